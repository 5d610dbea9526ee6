//! Each op's attributes, its checks and the kernel that it asks of a device.

pub mod general;
pub mod layers;
pub mod products;
pub mod update;
