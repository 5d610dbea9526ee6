//! Loads an MPI library of any of the three binary interfaces.
//!
//! Handles are `int` in MPICH and pointers in the other two. On the supported little-endian targets each travels in a
//! whole register or stack slot, so one `usize` serves for both, provided that it is zero before MPI writes to it.
#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use shardline_core::{Result, ensure, error};

use super::heap::freeze_break;

pub type Handle = usize;

const LIBRARY_VARIABLE: &str = "SHARDLINE_MPI_LIBRARY";
const OPEN_MPI_NAMES: [&str; 1] = ["libmpi.so.40"];
const MPICH_NAMES: [&str; 3] = ["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12"];
const STANDARD_NAMES: [&str; 2] = ["libmpi_abi.so.1", "libmpi_abi.so.0"];

/// The values that differ between the interfaces.
#[derive(Clone, Copy)]
pub struct Constants {
    pub interface: &'static str,
    pub world: Handle,
    pub byte: Handle,
    pub errors_return: Handle,
    pub in_place: usize,
    pub status_ignore: usize,
    pub thread_serialized: c_int,
}

const STANDARD: Constants = Constants {
    interface: "the standard ABI",
    world: 0x101,
    byte: 0x247,
    errors_return: 0x143,
    in_place: 1,
    status_ignore: 0,
    thread_serialized: 2048,
};

const MPICH: Constants = Constants {
    interface: "MPICH's ABI",
    world: 0x4400_0000,
    byte: 0x4c00_010d,
    errors_return: 0x5400_0001,
    in_place: usize::MAX,
    status_ignore: 1,
    thread_serialized: 2,
};

fn constants_of(library: &Library) -> Option<Constants> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the function has this signature, and may be called before MPI_Init. Of the objects, only addresses are taken.
    unsafe {
        // A library with an interface of its own may have the function too, and answers -1.
        if let Ok(version) = library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("MPI_Abi_get_version")
        {
            version(&mut major, &mut minor);
        }
        let address = |name: &str| library.get::<*const u8>(name).ok().map(|symbol| *symbol as usize);
        Some(match address("ompi_mpi_comm_world") {
            _ if major >= 1 => STANDARD,
            None => MPICH,
            Some(world) => Constants {
                interface: "Open MPI's ABI",
                world,
                byte: address("ompi_mpi_byte")?,
                errors_return: address("ompi_mpi_errors_return")?,
                thread_serialized: 2,
                ..STANDARD
            },
        })
    }
}

macro_rules! functions {
    ($($name:ident($($type:ty),*);)+) => {
        pub struct Api {
            pub path: String,
            pub constants: Constants,
            $(pub $name: unsafe extern "C" fn($($type),*) -> c_int,)+
        }

        impl Api {
            fn open(path: &Path) -> Option<Self> {
                let _frozen = freeze_break();
                // SAFETY: the signatures are the standard's, and the library stays loaded. Open MPI's plug-ins need its
                // symbols to be global.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL).ok()?);
                    let (path, constants) = (path.display().to_string(), constants_of(&library)?);
                    Some(Self { path, constants, $($name: *library.get(stringify!($name)).ok()?,)+ })
                }
            }
        }
    };
}

// Buffers are given by address.
functions! {
    MPI_Get_library_version(*mut c_char, *mut c_int);
    MPI_Error_string(c_int, *mut c_char, *mut c_int);
    MPI_Init_thread(usize, usize, c_int, *mut c_int);
    MPI_Finalize();
    MPI_Comm_set_errhandler(Handle, Handle);
    MPI_Comm_rank(Handle, *mut c_int);
    MPI_Comm_size(Handle, *mut c_int);
    MPI_Comm_group(Handle, *mut Handle);
    MPI_Group_incl(Handle, c_int, *const c_int, *mut Handle);
    MPI_Comm_create_group(Handle, Handle, c_int, *mut Handle);
    MPI_Allgather(usize, c_int, Handle, usize, c_int, Handle, Handle);
    MPI_Iallgatherv(usize, c_int, Handle, usize, *const c_int, *const c_int, Handle, Handle, *mut Handle);
    MPI_Ialltoallv(usize, *const c_int, *const c_int, Handle, usize, *const c_int, *const c_int, Handle, Handle, *mut Handle);
    MPI_Ibcast(usize, c_int, Handle, c_int, Handle, *mut Handle);
    MPI_Test(*mut Handle, *mut c_int, usize);
}

impl Api {
    /// Prefers the library that belongs to `launcher`, the program that started the ranks, since no other can join them.
    pub fn find(launcher: Option<&Path>) -> Result<Self> {
        if let Some(path) = std::env::var_os(LIBRARY_VARIABLE).map(PathBuf::from) {
            return Self::open(&path).ok_or_else(|| {
                error!(Transport, "{LIBRARY_VARIABLE} is {path:?}, which does not load as an MPI library")
            });
        }
        let is_set = |name: &str| std::env::var_os(name).is_some();
        let names = match (is_set("OMPI_COMM_WORLD_RANK"), is_set("PMI_RANK")) {
            (true, _) => [&OPEN_MPI_NAMES[..], &STANDARD_NAMES].concat(),
            (_, true) => [&MPICH_NAMES[..], &STANDARD_NAMES].concat(),
            _ => [&OPEN_MPI_NAMES[..], &MPICH_NAMES, &STANDARD_NAMES].concat(),
        };
        let programs = std::env::var_os("PATH").unwrap_or_default();
        let on_path = std::env::split_paths(&programs).map(|folder| folder.join("mpirun"));
        let launchers =
            launcher.map(PathBuf::from).into_iter().chain(on_path).filter_map(|path| path.canonicalize().ok());
        let prefixes = launchers.filter_map(|path| Some(path.parent()?.parent()?.to_owned()));
        let system = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        let folders = prefixes.flat_map(|prefix| ["lib", "lib64", &system].map(|name| prefix.join(name)));
        let mut paths =
            folders.chain([PathBuf::new()]).flat_map(|folder| names.iter().map(move |name| folder.join(name)));
        paths.find_map(|path| Self::open(&path)).ok_or_else(|| {
            let fix = format!("install Open MPI or MPICH, or set {LIBRARY_VARIABLE} to the library of your mpirun");
            error!(Transport, "MPI is missing ({} was not found); {fix}", names.join(" or "))
        })
    }

    fn text(write: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
        let (mut buffer, mut length) = (vec![0; 8193], 0);
        write(buffer.as_mut_ptr(), &mut length);
        // SAFETY: no interface writes more than 8,192 bytes, so a zero remains.
        unsafe { CStr::from_ptr(buffer.as_ptr()) }.to_string_lossy().into()
    }

    pub fn version(&self) -> String {
        // SAFETY: the buffer is large enough, and the call is allowed before MPI_Init.
        let text = Self::text(|buffer, length| unsafe { (self.MPI_Get_library_version)(buffer, length) });
        text.split(['\n', ',']).next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
    }

    pub fn check(&self, function: &str, status: c_int) -> Result<()> {
        // SAFETY: the buffer is large enough.
        let text = || Self::text(|buffer, length| unsafe { (self.MPI_Error_string)(status, buffer, length) });
        ensure!(status == 0, Transport, "{function} failed: {}", text());
        Ok(())
    }
}
