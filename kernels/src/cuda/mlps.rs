//! MLPs on the card, dense and routed.

use super::products::{ProductArgs, TOKEN_BLOCK};
use super::weights::MatrixArgs;
use super::{Cuda, Result, address};
use crate::card::Card;
use crate::{Activation, Buffer, ExpertRows};

/// Of the experts that are uploaded and multiplied together. Fewer would leave most of a large card idle.
pub const EXPERT_UPLOAD_BYTES: u64 = 160 << 20;

impl Cuda {
    /// Those on the card go first and together. The others go some at a time, each lot computed while the next is copied.
    pub(super) fn mlps(
        &self,
        experts: &[&ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()> {
        let (near, far): (Vec<&ExpertRows>, Vec<_>) = experts.iter().partition(|expert| expert.mlp.gate.is_on_card());
        let at_once = far.first().map_or(1, |expert| EXPERT_UPLOAD_BYTES / (3 * expert.mlp.gate.bytes()).max(1));
        [&near[..]]
            .into_iter()
            .chain(far.chunks(at_once.max(1) as usize))
            .try_for_each(|some| self.together(some, activation, x, results))
    }

    fn together(
        &self,
        experts: &[&ExpertRows],
        activation: Activation,
        x: &Buffer,
        results: &mut Buffer,
    ) -> Result<()> {
        let Some(inner) = experts.first().map(|expert| expert.mlp.gate.rows()) else { return Ok(()) };
        experts.iter().for_each(|expert| expert.assert_fits(x, inner, results));
        let matrices = self.on_card(&Vec::from_iter(experts.iter().flat_map(|expert| expert.mlp.matrices())))?;
        let (per_row, out) = ((results.rows() / x.rows()) as u32, self.writable(results)?);
        let (is_capped, caps) = activation.caps();

        let mut pieces = experts
            .iter()
            .zip(matrices.chunks(3))
            .flat_map(|(expert, mlp)| expert.choices.chunks(TOKEN_BLOCK).map(move |some| (mlp, some)))
            .peekable();
        while pieces.peek().is_some() {
            let (mut batch, mut choices) = (Vec::new(), Vec::new());
            while let Some((mlp, some)) = pieces.next_if(|(_, some)| choices.len() + some.len() <= TOKEN_BLOCK) {
                batch.push((mlp, choices.len(), some.len()));
                choices.extend(some.iter().map(|&choice| choice as u32));
            }
            // A lone token is addressed directly, which spares decoding a launch.
            let list = (batch.len() < choices.len()).then(|| self.list(&choices)).transpose()?;
            let gates = self.blank(choices.len(), inner)?;
            let ups = self.blank(choices.len(), inner)?;
            let mut inward = Vec::new();
            let mut outward = Vec::new();
            for (mlp, first, tokens) in batch {
                let hidden = [&gates, &ups].map(|values| address(values) + 4 * (first * inner) as u64);
                let [gate, up] =
                    [0, 1].map(|part| ProductArgs::new(MatrixArgs::of(&mlp[part]), address(x), hidden[part], tokens));
                let down = ProductArgs::new(MatrixArgs::of(&mlp[2]), hidden[0], out, tokens);
                if let Some(list) = &list {
                    let choices = list.address + 4 * first as u64;
                    inward.extend([gate, up].map(|job| ProductArgs { choices, gather: per_row, ..job }));
                    outward.push(ProductArgs { choices, scatter: 1, ..down });
                } else {
                    let choice = choices[first];
                    let x = address(x) + 4 * u64::from(choice / per_row) * x.width() as u64;
                    inward.extend([gate, up].map(|job| ProductArgs { x, ..job }));
                    outward.push(ProductArgs { out: out + 4 * u64::from(choice) * u64::from(down.out_width), ..down });
                }
            }
            // SAFETY: the shapes and the choices were checked, and each token has a row of both hidden buffers.
            unsafe {
                self.multiply(inward)?;
                self.for_each(
                    "activate",
                    choices.len() * inner,
                    &[&address(&gates), &address(&ups), &usize::from(is_capped), &caps[0], &caps[1]],
                )?;
                self.multiply(outward)?;
            }
        }
        Ok(())
    }
}
