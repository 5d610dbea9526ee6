//! Process groups and collectives.

pub mod cluster;
pub mod collectives;
pub mod groups;
pub mod launcher;
pub mod works;
