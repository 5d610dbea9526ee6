//! This process's one use of MPI, from `MPI_Init` to `MPI_Finalize`. One thread at a time calls the library.

use std::ffi::c_int;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::time::Duration;

use shardline_core::{Result, ensure};
use shardline_cuda::call;

use super::api::{Api, Handle};
use super::heap::{freeze_break, hold_heap_ends};
use crate::Control;
use crate::control::Patience;
use crate::queue::spawn;

static SESSION: OnceLock<Result<Session>> = OnceLock::new();

pub struct Session {
    pub api: Api,
    size: usize,
    is_finalized: AtomicBool,
}

/// MPICH reaches its launcher through an inherited descriptor, and crashes without it.
fn check_launchers_socket() -> Result<()> {
    let Ok(number) = std::env::var("PMI_FD") else { return Ok(()) };
    ensure!(
        std::fs::metadata(format!("/dev/fd/{number}")).is_ok_and(|file| file.file_type().is_socket()),
        Argument,
        "a program between the launcher and this rank, such as npx or npm, closed MPI's connection (PMI_FD); have the \
         launcher run node_modules/.bin/shardline, or node, directly"
    );
    Ok(())
}

impl Session {
    /// All ranks call it at the same point.
    pub fn start(launcher: Option<&Path>, rank: usize, size: usize) -> Result<&'static Self> {
        let start = || {
            check_launchers_socket()?;
            let (api, mut level, mut place) = (Api::find(launcher)?, 0, [0; 2]);
            let (world, wanted) = (api.constants.world, api.constants.thread_serialized);
            // Open MPI loads its plug-ins only now.
            let _frozen = freeze_break();
            let _held = api.version().starts_with("MPICH").then(hold_heap_ends);
            // SAFETY: MPI is initialized once, and each call writes one integer.
            unsafe {
                call!(&api, MPI_Init_thread(0, 0, wanted, &mut level))?;
                call!(&api, MPI_Comm_set_errhandler(world, api.constants.errors_return))?;
                call!(&api, MPI_Comm_rank(world, &mut place[0]))?;
                call!(&api, MPI_Comm_size(world, &mut place[1]))?;
            }
            ensure!(
                level >= wanted,
                Transport,
                "{} was built without support for threads; use another build",
                api.path
            );
            ensure!(
                place == [rank, size].map(|count| count as c_int),
                Transport,
                "the launcher started {size} ranks, but {} sees {}, so it is not the launcher's MPI; set \
                 SHARDLINE_MPI_LIBRARY, or use that library's own mpirun",
                api.path,
                place[1]
            );
            Ok(Self { api, size, is_finalized: AtomicBool::new(false) })
        };
        SESSION.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    /// Waits for all ranks, so call it only when all of them have left in good order.
    pub fn finish() {
        if let Some(Ok(session)) = SESSION.get()
            && !session.is_finalized.swap(true, SeqCst)
        {
            // SAFETY: the job has waited for its collectives, and `check_running` refuses later ones.
            unsafe { (session.api.MPI_Finalize)() };
        }
    }

    /// A program's own exit handler may start a collective after `finish`, when MPI must not be called.
    pub fn check_running(&self) -> Result<()> {
        let has_ended = self.is_finalized.load(SeqCst);
        ensure!(!has_ended, Transport, "this rank has left its job; run collectives before the process exits");
        Ok(())
    }

    /// All ranks' `bytes`, which have one length, in a row.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let (api, count, mut all) = (&self.api, bytes.len() as c_int, vec![0; bytes.len() * self.size]);
        let (byte, world) = (api.constants.byte, api.constants.world);
        // SAFETY: the buffers have the sizes that the counts say.
        unsafe {
            call!(
                api,
                MPI_Allgather(bytes.as_ptr() as usize, count, byte, all.as_mut_ptr() as usize, count, byte, world)
            )
        }?;
        Ok(all)
    }

    pub fn communicator(&'static self, members: &[usize], control: &dyn Control) -> Result<Handle> {
        let (api, world) = (&self.api, self.api.constants.world);
        if members.iter().copied().eq(0..self.size) {
            return Ok(world);
        }
        let ranks: Vec<_> = members.iter().map(|&rank| rank as c_int).collect();
        let create = move || {
            let (mut everyone, mut group, mut communicator) = (0, 0, 0);
            // SAFETY: the list has as many ranks as its count, and each call writes one handle.
            unsafe {
                call!(api, MPI_Comm_group(world, &mut everyone))?;
                call!(api, MPI_Group_incl(everyone, ranks.len() as c_int, ranks.as_ptr(), &mut group))?;
                call!(api, MPI_Comm_create_group(world, group, 0, &mut communicator))?;
                call!(api, MPI_Comm_set_errhandler(communicator, api.constants.errors_return)).map(|()| communicator)
            }
        };
        // It has no nonblocking form, so it runs on a thread that can be left behind. After that, MPI is not called again.
        let ((sender, created), mut patience) = (channel(), Patience::default());
        spawn("shardline-mpi", move || drop(sender.send(create())))?;
        loop {
            match created.recv_timeout(Duration::from_millis(20)) {
                Ok(outcome) => return outcome,
                Err(_) => patience.check(control.failure(), |_| false)?,
            }
        }
    }

    /// Starts a collective, and drives it to its end.
    pub fn complete(&self, control: &dyn Control, start: impl FnOnce(&mut Handle) -> Result<()>) -> Result<()> {
        let (api, mut request, mut is_done, mut patience) = (&self.api, 0, 0, Patience::default());
        start(&mut request)?;
        loop {
            // SAFETY: the request is in flight.
            if let Err(cause) = unsafe { call!(api, MPI_Test(&mut request, &mut is_done, api.constants.status_ignore)) }
            {
                // MPI may hear of a peer's death first, but cannot say whose.
                std::thread::sleep(Duration::from_millis(100));
                control.check_peers();
                return Err(cause);
            }
            if is_done != 0 {
                return Ok(());
            }
            patience.check(control.failure(), |_| false)?;
            std::thread::yield_now();
        }
    }
}
