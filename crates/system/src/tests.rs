//! What both forms promise. The `portable` feature chooses the one under test.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::{Command, Stdio};

use super::*;

#[test]
fn an_offered_file_can_be_opened_and_leaves_no_name_behind() {
    let (file, offer) = shared_file().unwrap();
    let opened = open_offered(std::process::id(), offer.number).unwrap();
    let _ = { offer };
    assert_eq!(file.metadata().unwrap().nlink(), 0);

    let mut read = [0; 3];
    file.write_all_at(&[1, 2, 3], 5).unwrap();
    opened.read_exact_at(&mut read, 5).unwrap();
    assert_eq!(read, [1, 2, 3]);
}

#[test]
fn a_temporary_file_is_private() {
    let (file, number) = temporary::create().unwrap();
    temporary::remove(number).unwrap();
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn a_process_is_alive_until_it_ends() {
    let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let process = Process::find(child.id()).unwrap();
    assert!(process.is_alive());
    child.wait().unwrap();
    assert!(!process.is_alive());
    assert!(Process::find(child.id()).is_none());
}

#[test]
fn nobody_set_a_variable_that_is_not_set() {
    assert!(Process::that_set("SHARDLINE_NO_SUCH_VARIABLE").is_none());
}
