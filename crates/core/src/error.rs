use std::fmt;

/// Why a call failed. Each kind is one `code` of `ShardlineError` in TypeScript.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Argument,
    Shape,
    DType,
    Device,
    /// An index, token id or label outside its range.
    Index,
    /// A tensor that was freed, or whose storage is empty.
    Freed,
    OutOfMemory,
    /// A file whose content is malformed.
    Format,
    Io,
    /// Ranks disagree on the order or shape of collectives.
    Collective,
    /// A peer failed, left or did not answer in time.
    Transport,
    /// A bug in Shardline.
    Internal,
}

impl ErrorKind {
    pub fn code(self) -> &'static str {
        match self {
            Self::Argument => "argument",
            Self::Shape => "shape",
            Self::DType => "dtype",
            Self::Device => "device",
            Self::Index => "index",
            Self::Freed => "freed",
            Self::OutOfMemory => "out-of-memory",
            Self::Format => "format",
            Self::Io => "io",
            Self::Collective => "collective",
            Self::Transport => "transport",
            Self::Internal => "internal",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Turns the payload of a caught panic into an error.
    pub fn from_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self::new(ErrorKind::Internal, format!("a bug in Shardline: {}", text.unwrap_or("unknown panic")))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`]: `error!(Shape, "matmul: ...")`.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds: `ensure!(a == b, Shape, "matmul: ...")`.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error!($kind, $($message)+));
        }
    };
}
