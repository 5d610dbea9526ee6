//! Things in flight that JavaScript holds by number, since a loop that never yields would pile up externals.

use std::collections::HashMap;

/// Numbers are never reused, so a stale one reaches nothing.
pub struct Numbered<T> {
    held: HashMap<u64, T>,
    issued: u64,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self { held: HashMap::new(), issued: 0 }
    }
}

impl<T> Numbered<T> {
    pub fn insert(&mut self, value: T) -> f64 {
        self.issued += 1;
        self.held.insert(self.issued, value);
        self.issued as f64
    }

    pub fn get(&self, number: f64) -> Option<&T> {
        self.held.get(&(number as u64))
    }

    pub fn remove(&mut self, number: f64) -> Option<T> {
        self.held.remove(&(number as u64))
    }
}
