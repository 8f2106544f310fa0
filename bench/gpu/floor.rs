//! The least that a prefill in bf16 has to do: multiply each token by the weights that it meets and
//! by the keys and values that it sees, and read each weight once.

use plumbline_kernels::{Branch, Linear, Mlp, Network, Operation, Selection};

#[derive(Default)]
pub struct Cost {
    pub flops: usize,
    pub bytes: usize,
}

pub fn of(network: &Network, tokens: usize) -> Cost {
    let mut cost = Cost::default();
    cost.add([&network.lm_head.clone().into()], 1);
    let blocks: Vec<_> = network.blocks().collect();
    for (index, block) in blocks.iter().enumerate() {
        // Only the last token needs the last feed-forward block.
        cost.add_branch(&block.branch, if index + 1 < blocks.len() { tokens } else { 1 });
    }
    cost
}

/// Of a query and a key, where a query sees at most `most`.
fn pairs(tokens: usize, most: usize) -> usize {
    (1..=tokens).map(|seen| seen.min(most)).sum()
}

fn linears(mlp: &Mlp) -> impl Iterator<Item = &Linear> {
    mlp.gate_proj.iter().chain([&mlp.up_proj, &mlp.down_proj])
}

impl Cost {
    fn add<'a>(&mut self, linears: impl IntoIterator<Item = &'a Linear>, rows: usize) {
        let size = |linear: &Linear| linear.weight.shape().iter().product::<usize>();
        let weights: usize = linears.into_iter().map(size).sum();
        self.flops += 2 * weights * rows;
        self.bytes += 2 * weights;
    }

    fn add_branch(&mut self, branch: &Branch, tokens: usize) {
        match &branch.operation {
            Operation::Attention(it) => {
                let linears = [&it.q.proj, &it.k.proj, &it.v.proj, &it.o_proj];
                self.add(linears.into_iter().chain(&it.gate_proj), tokens);
                self.flops +=
                    4 * it.q.proj.outputs() * pairs(tokens, it.sliding_window.unwrap_or(tokens));
            }
            Operation::LatentAttention(it) => {
                let heads = it.q_latent.iter().chain([&it.q, &it.latent, &it.k_rope]);
                self.add(heads.map(|it| &it.proj).chain([&it.kv_b_proj, &it.o_proj]), tokens);
                let mut seen = pairs(tokens, tokens);
                if let Selection::Indexer(indexer) = &it.selection {
                    self.add([&indexer.q.proj, &indexer.k.proj, &indexer.weights_proj], tokens);
                    let ranked = seen - pairs(tokens.min(indexer.top_k), tokens);
                    self.flops += 2 * indexer.q.proj.outputs() * ranked;
                    seen = pairs(tokens, indexer.top_k);
                }
                self.flops += 2 * (it.q.proj.outputs() + it.o_proj.weight.shape()[1]) * seen;
            }
            Operation::GatedDeltaNet(it) => {
                self.add(it.in_proj_qkv.iter().chain([&it.in_proj_z, &it.out_proj]), tokens);
                self.flops += 6 * tokens * it.in_proj_z.outputs() * it.key_dim;
            }
            Operation::Mamba2(it) => {
                self.add([&it.in_proj_z, &it.in_proj_ubc, &it.in_proj_dt, &it.out_proj], tokens);
                self.flops += 4 * tokens * it.in_proj_z.outputs() * it.state_dim;
            }
            Operation::Mlp(it) => self.add(linears(it), tokens),
            Operation::Moe(it) => {
                self.add(
                    it.shared_expert.iter().flat_map(linears).chain([&it.router.linear]),
                    tokens,
                );
                let choices = tokens * it.router.top_k;
                let used = &it.experts[..choices.min(it.experts.len())];
                self.add(used.iter().flat_map(linears), choices / used.len());
            }
            _ => unimplemented!("no benchmark has this operation"),
        }
    }
}
