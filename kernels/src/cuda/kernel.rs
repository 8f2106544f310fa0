//! Kernels as a network asks for them: a source, the constants to compile it with, and a block's size.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use super::mirror::Parameters;

/// Kernels move eight elements at a time.
pub const VECTOR: usize = 8;
/// These mirror common.cu.
pub const ROW_THREADS: usize = 128;
pub const ROW_STEP: usize = ROW_THREADS * VECTOR;

macro_rules! sources {
    ($($name:ident: $($file:literal)+;)*) => {
        /// Files of `cu/` that are compiled as one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Source { $($name,)* }

        impl Source {
            pub fn text(self) -> &'static str {
                match self {$(
                    Self::$name => concat!(
                        include_str!("cu/common.cu"),
                        $("#line 1 \"", $file, ".cu\"\n", include_str!(concat!("cu/", $file, ".cu")),)+
                    ),
                )*}
            }
        }
    };
}

sources! {
    Rows: "rows" "unpack" "head";
    Activate: "activation" "activate";
    Heads: "heads";
    Attention: "mma" "tile" "softmax" "attention";
    HopperAttention: "mma" "softmax" "hopper" "softmax_hopper" "attention_hopper";
    Sparse: "mma" "tile" "softmax" "entries" "sparse";
    HopperSparse: "mma" "softmax" "hopper" "softmax_hopper" "entries" "sparse_hopper";
    Indexer: "mma" "tile" "indexer";
    Summaries: "summaries";
    Recurrence: "mma" "tile" "recurrence_rows" "recurrence";
    Streams: "streams";
    Route: "choices" "route";
    Experts: "mma" "activation" "choices" "experts";
    HopperExperts: "mma" "hopper" "activation" "choices" "products_hopper" "experts_hopper";
    HopperMlp: "mma" "hopper" "activation" "products_hopper" "mlp_hopper";
    Tower: "tower";
}

/// What one run of the compiler is given.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Unit {
    pub source: Source,
    pub constants: Vec<(&'static str, usize)>,
}

impl Source {
    pub fn with(self, constants: &[(&'static str, usize)]) -> Unit {
        Unit { source: self, constants: constants.to_vec() }
    }
}

impl From<Source> for Unit {
    fn from(source: Source) -> Self {
        source.with(&[])
    }
}

/// A kernel that takes `P`.
#[derive(Clone)]
pub struct Kernel<P> {
    pub id: Arc<(Unit, &'static str)>,
    pub threads: usize,
    /// Dynamic shared memory, in bytes.
    pub shared: usize,
    parameters: PhantomData<P>,
}

/// What a network's kernels need to be loaded.
#[derive(Clone, Default)]
pub struct Kernels(pub BTreeMap<Unit, BTreeMap<&'static str, Needs>>);

#[derive(Clone)]
pub struct Needs {
    pub assertions: fn() -> String,
    pub shared: usize,
}

impl Kernels {
    pub fn add<P: Parameters>(&mut self, unit: Unit, threads: usize, shared: usize) -> Kernel<P> {
        let needs = self.0.entry(unit.clone()).or_default().entry(P::KERNEL);
        let needs = needs.or_insert(Needs { assertions: P::assertions, shared });
        needs.shared = needs.shared.max(shared);
        Kernel { id: Arc::new((unit, P::KERNEL)), threads, shared, parameters: PhantomData }
    }

    /// One of [`ROW_THREADS`] threads, without dynamic shared memory.
    pub fn on_rows<P: Parameters>(&mut self, unit: impl Into<Unit>) -> Kernel<P> {
        self.add(unit.into(), ROW_THREADS, 0)
    }
}
