//! What the fuzz tests share. `PROPTEST_CASES` makes them longer, and `PROPTEST_RNG_SEED` gives other cases.

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

pub fn config() -> ProptestConfig {
    let given = ProptestConfig::default();
    let rng_seed = if given.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { given.rng_seed };
    ProptestConfig { rng_seed, failure_persistence: None, ..given }
}

/// At some place, so many bytes give way to others.
pub type Edit = (Index, usize, Vec<u8>);

/// Often none, so that valid input is checked too.
pub fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let byte = prop_oneof![0u8..7, Just(255), any::<u8>()];
    let edit = prop_oneof![
        3 => (any::<Index>(), Just(1), prop::collection::vec(byte.clone(), 1)),
        1 => (any::<Index>(), Just(8), Just(vec![255; 8])),
        1 => (any::<Index>(), 0..9usize, prop::collection::vec(byte, 0..9)),
        1 => (any::<Index>(), Just(usize::MAX), Just(vec![])),
    ];
    prop::collection::vec(edit, 0..3)
}

pub fn edited(bytes: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for (place, count, others) in edits {
        let start = place.index(bytes.len() + 1);
        bytes.splice(start..start.saturating_add(*count).min(bytes.len()), others.iter().copied());
    }
    bytes
}
