//! Carrying prefixes between a card, where sequences run, and the host's memory, where there is room to keep them.

use std::sync::Arc;

use deltafin_kernels::{Buffer, Device, DeviceError, KdaState, PAGE_ROWS};

use crate::sequence::LayerState;
use crate::{RowCache, Sequence};

type Result<T> = std::result::Result<T, DeviceError>;

pub struct HostOffload {
    card: Arc<dyn Device>,
    host: Arc<dyn Device>,
    /// The last prefix that crossed, whose pages the next one will mostly share.
    last: Option<Sequence>,
}

impl HostOffload {
    pub fn new(card: Arc<dyn Device>, host: Arc<dyn Device>) -> Self {
        Self { card, host, last: None }
    }

    pub fn move_to_host(&mut self, sequence: Sequence) -> Result<Sequence> {
        let home = copy(sequence, [&*self.card, &*self.host], self.last.as_ref())?;
        Ok(self.last.insert(home).clone())
    }

    pub fn move_to_card(&mut self, sequence: Sequence) -> Result<Sequence> {
        copy(self.last.insert(sequence).clone(), [&*self.host, &*self.card], None)
    }
}

/// Whole pages that `known` already has on the far side are shared with it.
fn copy(mut sequence: Sequence, [from, to]: [&dyn Device; 2], known: Option<&Sequence>) -> Result<Sequence> {
    let carry = |buffer: &mut Buffer| to.upload(&from.download(buffer)?, buffer.width()).map(|copy| *buffer = copy);
    let carry_cache = |cache: &mut RowCache, known: Option<&RowCache>, rows: usize| {
        for (index, page) in cache.pages.iter_mut().enumerate() {
            match known.filter(|_| index < rows / PAGE_ROWS) {
                Some(known) => *page = known.pages[index].clone(),
                None => carry(Arc::make_mut(page))?,
            }
        }
        Ok(())
    };
    let common = known.map_or(0, |known| known.tokens.iter().zip(&sequence.tokens).take_while(|(a, b)| a == b).count());
    let drafter = known.filter(|known| known.drafter().is_some() && known.drafter() == sequence.drafter());
    let mut caches = known.into_iter().flat_map(Sequence::caches);
    for layer in &mut sequence.layers {
        match layer {
            LayerState::Attention(cache) => carry_cache(cache, caches.next(), common)?,
            LayerState::Kda(state) => {
                let KdaState { history, memory } = Arc::make_mut(state);
                history.iter_mut().chain([memory]).try_for_each(carry)?;
            }
        }
    }
    for (layer, cache) in sequence.drafter_rows.layers.iter_mut().enumerate() {
        carry_cache(cache, drafter.map(|known| &known.drafter_rows.layers[layer]), common)?;
    }
    Ok(sequence)
}

#[cfg(test)]
mod tests {
    use deltafin_kernels::Cpu;

    use super::*;
    use crate::LayerShape;

    #[test]
    fn every_value_crosses_and_only_the_common_pages_are_shared() {
        let cpu: Arc<dyn Device> = Arc::new(Cpu::new(None, Some(1)).unwrap());
        let shapes = [LayerShape::Kda { heads: 1, dim: 2, taps: 2 }, LayerShape::Attention { groups: 1, width: 1 }];
        let sequence = |parting: u32, len: u32| {
            let mut sequence = Sequence::new(&*cpu, &shapes).unwrap();
            sequence.tokens = (0..len).map(|at| if at < parting { at } else { at + len }).collect();
            let rows = cpu.upload(&Vec::from_iter(sequence.tokens.iter().map(|&id| id as f32)), 1).unwrap();
            sequence.cache(1).write(&*cpu, 0, &rows).unwrap();
            sequence
        };
        let values = |sequence: &mut Sequence| {
            Vec::from_iter(sequence.cache(1).pages.iter().map(|page| cpu.download(page).unwrap()))
        };
        let mut offload = HostOffload::new(cpu.clone(), cpu.clone());
        let mut first = offload.move_to_host(sequence(1000, 1000)).unwrap();
        let mut second = offload.move_to_host(sequence(600, 900)).unwrap();
        let shared = first.cache(1).pages.iter().zip(&second.cache(1).pages).map(|(a, b)| Arc::ptr_eq(a, b));
        assert_eq!(Vec::from_iter(shared), [true, true, false, false]);
        assert_eq!(values(&mut offload.move_to_card(second).unwrap()), values(&mut sequence(600, 900)));
    }
}
