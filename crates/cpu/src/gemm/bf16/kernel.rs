//! The bf16 instructions, which of them suits a processor, and the way to their tiles.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use shardline_core::{Result, error};

use super::tiles::{Tile, amx, avx512, bfmmla};
use super::{EDGE, Left, Right, padded};
use crate::Isa;
use crate::gemm::ahead::Ahead;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// `tdpbf16ps`.
    Amx,
    /// `vdpbf16ps`.
    Avx512,
    Bfmmla,
}

impl Instruction {
    pub const ALL: [Self; 3] = [Self::Amx, Self::Avx512, Self::Bfmmla];

    fn is_present(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx => Self::Avx512.is_present() && amx::native::is_present(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Isa::available().contains(&Isa::Avx512) && is_x86_feature_detected!("avx512bf16"),
            #[cfg(target_arch = "aarch64")]
            Self::Bfmmla => std::arch::is_aarch64_feature_detected!("bf16"),
            _ => false,
        }
    }

    /// Whether it beats widening to f32. Intel's `vdpbf16ps` and Apple's `bfmmla` are no faster than their f32.
    fn pays(self) -> bool {
        match self {
            Self::Amx => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => avx512::native::is_amd(),
            Self::Bfmmla => !cfg!(target_vendor = "apple"),
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx512 => false,
        }
    }
}

/// An instruction that this processor was found to have, or its portable form, which rounds alike and is very slow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    instruction: Instruction,
    native: bool,
}

impl Kernel {
    /// The name for no kernel: bf16 is widened, and multiplied as f32.
    pub const WIDENED: &str = "widened";

    pub fn portable(instruction: Instruction) -> Self {
        Self { instruction, native: false }
    }

    /// The native kernels that this processor has, the fastest first.
    pub fn native() -> impl Iterator<Item = Self> {
        let present = Instruction::ALL.into_iter().filter(|instruction| instruction.is_present());
        present.map(|instruction| Self { instruction, native: true })
    }

    /// The fastest kernel that goes with `isa`, unless widening is faster still.
    pub fn preferred(isa: Isa) -> Option<Self> {
        Self::native().find(|kernel| kernel.instruction.pays()).filter(|_| Isa::available().last() == Some(&isa))
    }

    pub fn named(name: &str) -> Result<Option<Self>> {
        let all = || Self::native().chain(Instruction::ALL.map(Self::portable));
        match all().find(|kernel| kernel.to_string() == name) {
            None if name != Self::WIDENED => {
                let names: String = all().map(|kernel| format!(", {kernel}")).collect();
                Err(error!(Device, "this processor has no {name:?} kernel for bf16; it has {}{names}", Self::WIDENED))
            }
            found => Ok(found),
        }
    }

    pub fn instruction(self) -> Instruction {
        self.instruction
    }

    #[inline]
    pub fn is_native(self) -> bool {
        self.native
    }

    /// Readies this thread's registers. That takes as long as a few tiles, so do it once for a task.
    pub fn engage(self) -> Engaged {
        assert!(self.is_permitted() && !IS_ENGAGED.replace(true));
        #[cfg(target_arch = "x86_64")]
        if self.holds_registers() {
            amx::native::configure();
        }
        Engaged { kernel: self, thread: PhantomData }
    }

    /// Whether the system lets this process run it.
    pub(super) fn is_permitted(self) -> bool {
        !self.holds_registers() || shardline_system::permit_amx()
    }

    fn holds_registers(self) -> bool {
        self.native && self.instruction == Instruction::Amx
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let name = match self.instruction {
            Instruction::Amx => "amx",
            Instruction::Avx512 => "avx512",
            Instruction::Bfmmla => "bfmmla",
        };
        write!(out, "{}{name}", if self.native { "" } else { "portable-" })
    }
}

thread_local! {
    static IS_ENGAGED: Cell<bool> = const { Cell::new(false) };
}

/// A kernel that is ready on this thread. A thread has one at a time, as dropping one frees AMX's registers.
pub struct Engaged {
    kernel: Kernel,
    thread: PhantomData<*const ()>,
}

impl Engaged {
    pub fn kernel(&self) -> Kernel {
        self.kernel
    }

    /// Runs a native kernel's instruction alone for some milliseconds, and returns the floating-point operations that it did.
    pub(crate) fn spin(&self) -> usize {
        // SAFETY: a native kernel exists only where its instruction does, and it is engaged.
        unsafe {
            match (self.kernel.instruction, self.kernel.native) {
                #[cfg(target_arch = "x86_64")]
                (Instruction::Amx, true) => amx::native::spin(),
                #[cfg(target_arch = "x86_64")]
                (Instruction::Avx512, true) => avx512::native::spin(),
                #[cfg(target_arch = "aarch64")]
                (Instruction::Bfmmla, true) => bfmmla::native::spin(),
                _ => 0,
            }
        }
    }

    /// Sets `sums`, whose rows are `stride` apart, to `left` · `right`, or with `carries_on` adds the terms to them.
    /// Their padding may be written too. Each tile of the result takes a turn of `ahead` for each `EDGE` of depth.
    #[inline]
    pub fn multiply(
        &self,
        left: Left,
        right: Right,
        sums: &mut [f32],
        stride: usize,
        carries_on: bool,
        ahead: &mut Ahead,
    ) {
        let ([rows, depth], columns) = (left.shape(), padded(right.columns()));
        assert!(depth == right.depth() && (rows == 0 || (padded(rows) - 1) * stride + columns <= sums.len()));
        for row in (0..rows).step_by(EDGE) {
            for column in (0..columns).step_by(EDGE) {
                let tile = Tile {
                    left: left.row(row),
                    left_stride: left.stride(),
                    right: right.panel(column),
                    rows: EDGE.min(rows - row),
                    depth,
                    sums: sums[row * stride + column..].as_mut_ptr(),
                    sums_stride: stride,
                    carries_on,
                };
                // SAFETY: both operands hold their padding, and the sums were just checked.
                unsafe { self.tile(tile, ahead) };
            }
        }
    }

    /// # Safety
    /// The tile is in bounds.
    #[inline]
    unsafe fn tile(&self, tile: Tile, ahead: &mut Ahead) {
        // SAFETY: the caller's promise. A native kernel exists only where its instruction does, and it is engaged.
        unsafe {
            match (self.kernel.instruction, self.kernel.native) {
                #[cfg(target_arch = "x86_64")]
                (Instruction::Amx, true) => amx::multiply(&mut amx::native::Native, tile, ahead),
                #[cfg(target_arch = "x86_64")]
                (Instruction::Avx512, true) => avx512::native::multiply(tile, ahead),
                #[cfg(target_arch = "aarch64")]
                (Instruction::Bfmmla, true) => bfmmla::native::multiply(tile, ahead),
                (Instruction::Amx, _) => amx::multiply(&mut amx::Portable::default(), tile, ahead),
                (Instruction::Avx512, _) => avx512::multiply::<avx512::Portable>(tile, ahead),
                (Instruction::Bfmmla, _) => bfmmla::multiply::<bfmmla::Portable>(tile, ahead),
            }
        }
    }
}

impl Drop for Engaged {
    fn drop(&mut self) {
        IS_ENGAGED.set(false);
        #[cfg(target_arch = "x86_64")]
        if self.kernel.holds_registers() {
            amx::native::release();
        }
    }
}
