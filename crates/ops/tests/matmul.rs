use shardline_core::random::Stream;
use shardline_core::{DType, Tensor};
use shardline_cpu::gemm::bf16::{Instruction, Kernel};
use shardline_cpu::{Cpu, Isa};
use shardline_ops::general::storage::{cast, full};
use shardline_ops::layers::attention::Attention;
use shardline_ops::matmul::cross_entropy::{CrossEntropyCall, linear_cross_entropy};
use shardline_ops::matmul::dense::{linear, matmul};
use shardline_ops::matmul::gemm::MatmulOut;
use shardline_ops::matmul::grouped::{RowGroups, grouped_linear, grouped_weight_gradient};
use shardline_ops::matmul::projection::{Projection, WantedGradients};

const FRESH: MatmulOut = MatmulOut::new(DType::F32);
const SWAPS: [[bool; 2]; 4] = [[false, false], [false, true], [true, false], [true, true]];

fn devices(threads: usize) -> impl Iterator<Item = &'static Cpu> {
    Isa::available().into_iter().map(move |isa| Cpu::start_with(isa, None, threads).unwrap())
}

/// A device for each native bf16 kernel, and for these portable ones.
fn bf16_devices(portable: &[Instruction], threads: usize) -> impl Iterator<Item = &'static Cpu> {
    let kernels = Kernel::native().chain(portable.iter().copied().map(Kernel::portable));
    kernels.map(move |kernel| Cpu::start_with(Isa::choose(None).unwrap(), Some(kernel), threads).unwrap())
}

/// Each way to multiply, with a type that takes it. Portable kernels are slow, so BFMMLA, which is cut much as AMX is, is left out.
fn arithmetics(threads: usize) -> impl Iterator<Item = (&'static Cpu, DType)> {
    let in_bf16 = bf16_devices(&[Instruction::Amx, Instruction::Avx512], threads).map(|cpu| (cpu, DType::BF16));
    devices(threads).map(|cpu| (cpu, DType::F32)).chain(in_bf16)
}

fn name(cpu: &Cpu) -> String {
    format!("{:?} {:?}", cpu.isa(), cpu.bf16().kernel())
}

fn random(cpu: &'static Cpu, seed: u64, shape: &[usize], dtype: DType) -> Tensor {
    let stream = Stream::new(seed, 0, 0);
    let values: Vec<_> = (0..shape.iter().product::<usize>() as u32).map(|i| stream.uniform(i) - 0.5).collect();
    cast(&Tensor::from_slice(cpu, shape, &values).unwrap(), dtype).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f64> {
    cast(tensor, DType::F64).unwrap().to_vec().unwrap()
}

/// Leaves NaN in the memory that the next allocations get.
fn soil(cpu: &'static Cpu) {
    let sizes = [8 << 20].into_iter().chain([8 << 10; 64]);
    drop(sizes.map(|size| full(&[size], f64::NAN, DType::F32, cpu).unwrap()).collect::<Vec<_>>());
}

fn assert_close(found: &[f64], expected: &[f64], tolerance: f64, case: &str) {
    assert_eq!(found.len(), expected.len(), "{case}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let close = (found - expected).abs() <= tolerance * (1.0 + expected.abs());
        assert!(close, "{case}: element {index} is {found}, not {expected}");
    }
}

fn check_matmul(cpu: &'static Cpu, size @ [rows, depth, columns]: [usize; 3], dtype: DType, swaps: [bool; 2]) {
    let stored = |swap: bool, shape: [usize; 2]| if swap { [shape[1], shape[0]] } else { shape };
    let a = random(cpu, 1, &stored(swaps[0], [rows, depth]), dtype);
    let b = random(cpu, 2, &stored(swaps[1], [depth, columns]), dtype);
    let (left, right) = (values(&a), values(&b));
    let term = |row: usize, column: usize, step: usize| {
        left[if swaps[0] { step * rows + row } else { row * depth + step }]
            * right[if swaps[1] { column * depth + step } else { step * columns + column }]
    };
    let sum = |index: usize| (0..depth).map(|step| term(index / columns, index % columns, step)).sum::<f64>();
    let expected: Vec<_> = (0..rows * columns).map(sum).collect();

    let multiply = |out| matmul(&a, swaps[0], &b, swaps[1], out).unwrap();
    for out_dtype in if dtype.size() == 2 { vec![dtype, DType::F32] } else { vec![dtype] } {
        let case = format!("{} {size:?} {swaps:?} {dtype} to {out_dtype}", name(cpu));
        let tolerance = [4e-3, 2e-5, 1e-13][out_dtype.size() / 4];
        assert_close(&values(&multiply(MatmulOut::new(out_dtype)).unwrap()), &expected, tolerance, &case);
        let sum = random(cpu, 3, &[rows, columns], out_dtype);
        let added: Vec<_> = values(&sum).iter().zip(&expected).map(|(before, term)| before + term).collect();
        multiply(MatmulOut::add_to(&sum));
        assert_close(&values(&sum), &added, tolerance, &case);
    }
}

#[test]
fn matmuls_match_a_sum_in_f64_around_every_tile_and_block() {
    let tiles = (1..=8).flat_map(|rows| [1, 7, 16, 17, 33, 49, 64, 65].map(|columns| [rows, 19, columns]));
    let empty = [[0, 3, 2], [2, 3, 0], [2, 0, 3], [9, 0, 70]];
    let blocks =
        [[1, 1025, 257], [4, 33, 513], [7, 2049, 129], [2049, 3, 5], [193, 10_925, 2], [103, 40, 577], [33, 70, 101]];
    for cpu in devices(3) {
        soil(cpu);
        for size in tiles.clone().chain(empty).chain(blocks) {
            for dtype in DType::FLOATS {
                for swaps in SWAPS {
                    check_matmul(cpu, size, dtype, swaps);
                }
            }
        }
    }
}

#[test]
fn bf16_matmuls_match_a_sum_in_f64_around_every_tile_and_block() {
    let tiles =
        [1, 2, 3, 5, 9, 16, 17, 32, 33].into_iter().zip([[19, 1], [32, 33], [64, 32], [33, 17]].into_iter().cycle());
    let tiles = tiles.map(|(rows, [depth, columns])| [rows, depth, columns]).chain([[0, 3, 2], [2, 3, 0], [9, 0, 70]]);
    for cpu in bf16_devices(&Instruction::ALL, 3) {
        soil(cpu);
        for size in tiles.clone() {
            SWAPS.into_iter().for_each(|swaps| check_matmul(cpu, size, DType::BF16, swaps));
        }
        // Several runs, where those are short.
        for size in [[35, 672, 40], [2, 800, 230]] {
            SWAPS[1..3].iter().for_each(|&swaps| check_matmul(cpu, size, DType::BF16, swaps));
        }
    }
    // Several runs, blocks, slabs and tasks, and a depth that is cut.
    let blocks =
        [[3, 32, 1100], [4200, 9, 3], [200, 170, 290], [37, 2464, 33], [2, 5200, 40], [2, 7200, 40], [520, 2400, 2]];
    for cpu in bf16_devices(&[Instruction::Avx512], 3) {
        soil(cpu);
        for size in blocks {
            SWAPS[1..3].iter().for_each(|&swaps| check_matmul(cpu, size, DType::BF16, swaps));
        }
    }
}

#[test]
fn a_native_bf16_kernel_rounds_as_its_portable_form() {
    let product = |kernel| {
        let cpu = Cpu::start_with(Isa::Portable, Some(kernel), 1).unwrap();
        assert_eq!(cpu.bf16().kernel(), Some(kernel));
        let [a, b] = [1, 2].map(|seed| random(cpu, seed, &[40, 700], DType::BF16));
        values(&matmul(&a, false, &b, true, FRESH).unwrap().unwrap())
    };
    // The portable `vdpbf16ps` follows Intel's manual, and AMD's, where it is preferred, need only pass its trial.
    let on_amd = |kernel: &Kernel| {
        kernel.instruction() == Instruction::Avx512 && Kernel::preferred(Isa::choose(None).unwrap()) == Some(*kernel)
    };
    for kernel in Kernel::native().filter(|kernel| !on_amd(kernel)) {
        assert!(product(kernel) == product(Kernel::portable(kernel.instruction())), "{kernel}");
    }
    let [amx, avx512, bfmmla] = Instruction::ALL.map(Kernel::portable).map(product);
    assert!(amx != avx512 && avx512 != bfmmla && bfmmla != amx);
}

#[test]
fn a_row_has_the_same_bits_whatever_the_threads_and_the_other_rows() {
    for (cpu, dtype) in arithmetics(1) {
        for ([depth, columns], transposed) in [([1100, 130], false), ([2464, 70], true)] {
            let (x, bias) = (random(cpu, 1, &[150, depth], dtype), random(cpu, 2, &[columns], dtype));
            let weight = &random(cpu, 3, &if transposed { [columns, depth] } else { [depth, columns] }, dtype);
            let rows = |first: usize, count: usize| {
                let x = &x.view(first * depth, &[count, depth]).unwrap();
                let sums = matmul(x, false, weight, transposed, FRESH).unwrap().unwrap();
                let [biased, twice] = [(); 2].map(|()| linear(x, weight, transposed, Some(&bias)).unwrap());
                matmul(x, false, weight, transposed, MatmulOut::add_to(&twice)).unwrap();
                [sums, biased, twice].map(|result| values(&result))
            };
            let whole = rows(0, 150);
            for (threads, first, count) in [(5, 1, 149), (2, 7, 1), (3, 11, 3), (1, 20, 5), (2, 9, 8), (1, 2, 29)] {
                cpu.set_threads(threads).unwrap();
                let expected = whole.each_ref().map(|all| &all[first * columns..][..count * columns]);
                assert!(rows(first, count) == expected, "{} {count}", name(cpu));
            }
        }
    }
}

#[test]
fn a_query_has_the_same_bits_in_decoding_as_among_the_others() {
    const TOKENS: usize = 210;
    for (cpu, dtype) in arithmetics(2) {
        let [q, k, v] = [(1, 3), (2, 1), (3, 1)].map(|(seed, heads)| random(cpu, seed, &[TOKENS, heads, 40], dtype));
        for window in [usize::MAX, 75] {
            let attend = |queries: std::ops::Range<usize>| {
                let q = &q.view(queries.start * 120, &[queries.len(), 3, 40]).unwrap();
                let [k, v] = &[&k, &v].map(|all| all.view(0, &[queries.end, 1, 40]).unwrap());
                let (boundaries, key_boundaries) = (&[0, queries.len()], &[0, queries.end]);
                let (scale, softcap, causal, dropout, cache_rows) = (1.7, None, true, None, None);
                let attention = Attention {
                    q,
                    k,
                    v,
                    boundaries,
                    key_boundaries,
                    scale,
                    softcap,
                    causal,
                    window,
                    dropout,
                    cache_rows,
                };
                attention.forward().unwrap().map(|result| values(&result))
            };
            let [outs, log_sums] = attend(0..TOKENS);
            for queries in [0..1, 31..32, 95..97, 96..97, 130..131, 171..200, 209..210] {
                let expected =
                    [&outs[queries.start * 120..queries.end * 120], &log_sums[queries.start * 3..queries.end * 3]];
                assert!(attend(queries.clone()) == expected, "{} {window} {queries:?}", name(cpu));
            }
        }
    }
}

#[test]
fn a_transposed_left_side_gives_the_same_bits_whether_or_not_it_is_copied() {
    // In place on every instruction set, in place where tiles are wide, copied for its stride, and thin.
    for [rows, depth, columns] in [[301, 1100, 17], [200, 130, 330], [512, 1030, 70], [3, 50, 70]] {
        for cpu in devices(3) {
            let (left, right) =
                (random(cpu, 1, &[depth, rows], DType::F32), random(cpu, 2, &[depth, columns], DType::F32));
            let stored: Vec<f32> = left.to_vec().unwrap();
            let swapped: Vec<_> = (0..rows * depth).map(|at| stored[at % depth * rows + at / depth]).collect();
            let swapped = Tensor::from_slice(cpu, &[rows, depth], &swapped).unwrap();
            let [found, expected] = [(&left, true), (&swapped, false)]
                .map(|(left, transposed)| values(&matmul(left, transposed, &right, false, FRESH).unwrap().unwrap()));
            assert!(found == expected, "{:?} {rows} {depth} {columns}", cpu.isa());
        }
    }
}

#[test]
fn a_group_has_the_same_bits_whatever_the_other_groups() {
    let counts = [3, 400, 0, 7, 8, 29, 31, 128, 1, 5, 50, 0, 12];
    for (cpu, dtype) in arithmetics(3) {
        let widths = if cpu.bf16().wanted().is_none_or(Kernel::is_native) { [530, 200] } else { [70, 33] };
        let [x, dy] = widths.map(|width| random(cpu, width as u64, &[counts.iter().sum(), width], dtype));
        let weights = random(cpu, 1, &[counts.len(), widths[1], widths[0]], dtype);
        let matmuls = |x: &Tensor, dy: &Tensor, weights: &Tensor, counts: &[usize]| {
            let groups = RowGroups::of(counts, true);
            let y = grouped_linear(x, weights, true, &groups, FRESH);
            let dx = grouped_linear(dy, weights, false, &groups, FRESH);
            [y, dx, grouped_weight_gradient(x, dy, &groups, FRESH)].map(|result| values(&result.unwrap().unwrap()))
        };
        let (mut apart, mut first) = ([vec![], vec![], vec![]], 0);
        for (group, &count) in counts.iter().enumerate() {
            let rows = |all: &Tensor| all.view(first * all.shape()[1], &[count, all.shape()[1]]).unwrap();
            let weight = weights.view(group * widths[0] * widths[1], &[1, widths[1], widths[0]]).unwrap();
            let alone = matmuls(&rows(&x), &rows(&dy), &weight, &[count]);
            apart.iter_mut().zip(alone).for_each(|(all, part)| all.extend(part));
            first += count;
        }
        assert!(matmuls(&x, &dy, &weights, &counts) == apart, "{}", name(cpu));
    }
}

/// The outputs and gradients of the fused ops.
fn fused_results(cpu: &'static Cpu, dtype: DType) -> Vec<f64> {
    soil(cpu);
    let [q, k, v, dout] =
        [(1, 6), (2, 2), (3, 2), (4, 6)].map(|(seed, heads)| random(cpu, seed, &[300, heads, 21], dtype));
    let boundaries = &[0, 1, 1, 40, 300];
    let (key_boundaries, dropout) = (boundaries, None);
    let attention = Attention {
        cache_rows: None,
        q: &q,
        k: &k,
        v: &v,
        boundaries,
        key_boundaries,
        scale: 2.0,
        softcap: None,
        causal: true,
        window: 130,
        dropout,
    };
    let [out, log_sums] = attention.forward().unwrap();
    let mut results = attention.backward(&out, &log_sums, &dout, None).unwrap().to_vec();

    let (hidden, weight) = (random(cpu, 5, &[70, 33], dtype), random(cpu, 6, &[1029, 33], dtype));
    let labels = (0..70).map(|row| f64::from(row % 9 * 128 - 1).max(-1.0)).collect();
    let call = CrossEntropyCall {
        projection: Projection { hidden: hidden.clone(), weight: weight.clone(), softcap: None },
        labels,
        ignore_index: -1.0,
        label_smoothing: 0.1,
        temperature: 1.0,
        wanted: WantedGradients { hidden: true, weight: true, add_weight_to: None },
        loss_weights: None,
    };
    let loss = linear_cross_entropy(call).unwrap();
    results.extend([out, loss.losses, loss.hidden_gradient.unwrap(), loss.weight_gradient.unwrap()]);

    let (groups, experts) = (RowGroups::of(&[0, 1, 40, 3, 0, 9, 17], false), random(cpu, 7, &[7, 65, 33], dtype));
    let mixed = grouped_linear(&hidden, &experts, true, &groups, MatmulOut::new(dtype)).unwrap().unwrap();
    results.extend([grouped_weight_gradient(&hidden, &mixed, &groups, FRESH).unwrap().unwrap(), mixed]);
    results.iter().flat_map(values).collect()
}

#[test]
fn fused_ops_agree_on_every_instruction_set_and_exactly_on_any_threads() {
    for ((alone, dtype), (several, _)) in arithmetics(1).zip(arithmetics(5)) {
        let (results, widened) = (fused_results(alone, dtype), Cpu::start_with(Isa::Portable, None, 1).unwrap());
        let tolerance = if dtype == DType::F32 { 1e-5 } else { 1e-2 };
        assert_close(&results, &fused_results(widened, dtype), tolerance, &name(alone));
        assert!(results == fused_results(several, dtype), "{}", name(alone));
    }
}
