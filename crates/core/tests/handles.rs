use shardline_core::{DType, ErrorKind, HandleTable, Tensor};
use shardline_cpu::{Cpu, Isa};

#[test]
fn a_storage_is_refilled_only_with_its_own_type() {
    let (cpu, mut table) = (Cpu::start(Isa::Portable, 1).unwrap(), HandleTable::default());
    let handle = table.insert_unfilled(cpu, &[1], DType::I64).unwrap();
    let view = table.get(handle).unwrap();

    // Each is small, but together they are the i64 2³² + 1.
    let halves = Tensor::from_slice(cpu, &[2], &[1i32, 1]).unwrap();
    assert_eq!(view.refill_storage(&halves).unwrap_err().kind, ErrorKind::DType);
    assert_eq!(view.tensor().unwrap_err().kind, ErrorKind::Freed);

    view.refill_storage(&Tensor::from_slice(cpu, &[1], &[7i64]).unwrap()).unwrap();
    assert_eq!(view.tensor().unwrap().to_vec::<i64>().unwrap(), [7]);
}
