pub mod general;
pub mod layers;
pub mod products;
