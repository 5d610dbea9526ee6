//! The functions that Shardline calls in NVIDIA's libraries, with cudarc's types and constants.
//!
//! cudarc's own loader searches only the loader path, and panics when something is missing, so the tables here load the
//! functions. Each table is a macro, which the simulator expands too. Statuses are plain numbers, as a newer library may
//! return one that cudarc's enums lack.
#![allow(non_camel_case_types, non_snake_case)]

pub mod blas;
pub mod driver;
pub mod nccl;
pub mod nvrtc;

use std::ffi::{CStr, c_char};

/// Defines a struct with a field for each function, and `get`, which loads it once.
macro_rules! define_table {
    ($table:ident; $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {
        pub struct $table {
            pub path: String,
            $(pub $name: unsafe extern "C" fn($($type),*) -> $result,)+
        }

        impl $table {
            pub fn get() -> shardline_core::Result<&'static Self> {
                static TABLE: std::sync::OnceLock<shardline_core::Result<$table>> = std::sync::OnceLock::new();
                let load = || {
                    crate::discovery::Library::$table.load(|found| {
                        // SAFETY: these are the signatures in NVIDIA's headers, as `npm run check:nvidia` checks.
                        Ok(Self { path: found.path.clone(), $($name: unsafe { found.function(stringify!($name))? },)+ })
                    })
                };
                TABLE.get_or_init(load).as_ref().map_err(Clone::clone)
            }
        }
    };
}
use define_table;

/// `call!(table, function(arguments))` turns the status into a `Result`. The caller vouches for the arguments.
#[macro_export]
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let table = $table;
        table.check(stringify!($name), (table.$name)($($argument),*))
    }};
}

/// # Safety
/// `pointer` is null, or points to a string that ends in a zero byte.
pub unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into() }
}
