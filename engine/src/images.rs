//! Images in prompts: which a model can take, how a prompt is known by them, and getting their rows into its pass.

use std::ops::Range;
use std::sync::Arc;

use deltafin_kv::Segment;
use deltafin_storage::{Installed, Store};
use deltafin_text::{ChatError, Codec, Image};
use deltafin_verifier::{ImagePass, Model};

use crate::plan::{CHUNK_ROWS, Pools, Usage, largest};
use crate::{EngineError, Result, Survey};

/// No vocabulary has ids from here on.
pub const FIRST_IMAGE_ID: u32 = 1 << 31;

impl Survey {
    pub fn codec(&self) -> Result<Codec> {
        let codec = Codec::open(self.source.meta())?;
        Ok(match self.store.preprocessor_folder() {
            Some(folder) if folder != self.store.meta => codec.with_preprocessor_in(folder),
            _ => codec,
        })
    }

    /// Why the model can't take images, if it can't, and the remedy.
    pub fn lacks_sight(&self, codec: &Codec) -> Option<String> {
        let Some(tower) = self.blueprint.tower().filter(|_| !self.source.stand_in) else {
            return Some("this model has no vision tower; remove the image, or use Kimi K3".into());
        };
        let name = &self.source.name;
        let is_install = matches!(Installed::open(&self.source.folder), Ok(Some(_))) && name.contains('/');
        let setup = is_install.then(|| format!("run `deltafin setup --model {name}` and start again"));
        let there = || format!("run `deltafin setup --stream` in {} and start again", self.source.folder.display());
        let setup = setup.or(Store::is_earlier_install(&self.source.folder).then(there));
        if self.store.preprocessor_folder().is_none() {
            let copy = "put preprocessor_config.json and the model's last two shards in its folder, and start again";
            return Some(format!("the model's vision tower is not installed; {}", setup.as_deref().unwrap_or(copy)));
        }
        let cause = match (tower, codec.patch_size()) {
            (Err(cause), _) => cause.to_string(),
            (_, Err(cause)) => cause.into(),
            (Ok(tower), Ok(patch)) if tower.patch == patch => return None,
            _ => "`patch_size` differs between config.json and preprocessor_config.json".into(),
        };
        let remedy = setup.map_or(String::new(), |setup| format!(". To mend an install, {setup}"));
        Some(format!("the model's vision tower can't be used: {cause}{remedy}"))
    }

    /// A codec that takes only the images that this model can, with this memory.
    pub(crate) fn limit_images(&self, codec: Codec, pools: &Pools) -> Codec {
        if let Some(reason) = self.lacks_sight(&codec) {
            return codec.without_images(reason);
        }
        let pixels = (pools.host.own + pools.host.cache + pools.trunk.lendable) / 3;
        let fits = |tokens: usize| {
            let rows = tokens.min(CHUNK_ROWS.0);
            let state = Usage::bytes(2 * pools.sizes.recurrent);
            pools.fits(state + Usage::prompt(rows, false) + pools.viewing(tokens, pixels, rows))
        };
        codec.with_room_for_images(largest(self.demands.shape.max_context, fits), pixels)
    }
}

/// A prompt's images.
///
/// Two images of one size have the same tokens. So in the ids by which a prompt is saved, shared and remembered, a hash
/// of each image stands in for all of its positions.
#[derive(Clone, Debug, Default)]
pub struct Images {
    /// In the prompt's order.
    all: Arc<[Image]>,
    /// The prompt as the model reads it.
    true_ids: Arc<[u32]>,
}

impl Images {
    pub fn hash_into(ids: &mut [u32], images: &[Image]) -> std::result::Result<Self, ChatError> {
        let true_ids = if images.is_empty() { Arc::default() } else { Arc::from(&*ids) };
        for image in images {
            let mut stream = blake3::Hasher::new_keyed(&image.digest()?).finalize_xof();
            for id in &mut ids[image.span.clone()] {
                let mut bytes = [0; 4];
                stream.fill(&mut bytes);
                *id = u32::from_le_bytes(bytes) | FIRST_IMAGE_ID;
            }
        }
        Ok(Self { all: images.into(), true_ids })
    }

    /// The indexes of those that have any of these positions.
    fn within(&self, positions: &Range<usize>) -> Range<usize> {
        let first = self.all.partition_point(|image| image.span.end <= positions.start);
        first..self.all.partition_point(|image| image.span.start < positions.end).max(first)
    }

    /// What a pass over these positions needs for them, beyond its rows' own memory. They take their turns.
    pub fn usage(&self, positions: &Range<usize>, pools: &Pools) -> Usage {
        let images = &self.all[self.within(positions)];
        let pixels = images.iter().map(Image::preparing_bytes).max().unwrap_or(0);
        let tokens = images.iter().map(Image::tokens).max();
        tokens.map_or(Usage::default(), |tokens| pools.viewing(tokens, pixels, positions.len()))
    }
}

/// What a prompt's pass has to do about its images before its first layer.
#[derive(Default)]
pub struct Viewing {
    /// The indexes of those that it has still to get.
    unseen: Range<usize>,
    is_embedded: bool,
    /// The image in the tower. One that reaches into the next chunk stays for that.
    open: Option<(usize, ImagePass)>,
}

impl Viewing {
    pub fn begin(&mut self, images: &Images, segment: &Segment) {
        self.unseen = if segment.layer == 0 { images.within(&segment.positions()) } else { 0..0 };
        self.is_embedded = false;
        self.open.take_if(|(index, _)| !self.unseen.contains(index));
    }

    pub fn is_over(&self) -> bool {
        self.unseen.is_empty()
    }

    pub fn usage(&self, images: &Images, segment: Option<&Segment>, pools: &Pools) -> Usage {
        match segment.filter(|_| !self.is_over()) {
            Some(segment) => images.usage(&segment.positions(), pools),
            None => Usage::bytes(self.open.as_ref().map_or(0, |(_, pass)| pass.bytes())),
        }
    }

    /// Takes the next image one step further. After an error it can be called again.
    pub fn step(&mut self, model: &mut Model, images: &Images, segment: &mut Segment) -> Result<()> {
        let positions = segment.positions();
        if !self.is_embedded {
            let true_id = |(position, id): (usize, &u32)| *images.true_ids.get(position).unwrap_or(id);
            let ids = Vec::from_iter(positions.clone().zip(segment.tokens()).map(true_id));
            model.embed_segment(segment, &ids)?;
            self.is_embedded = true;
        }
        let index = self.unseen.start;
        let image = &images.all[index];
        if image.rows.start < positions.end && positions.start < image.rows.end {
            let Some((_, pass)) = self.open.as_mut().filter(|(open, _)| *open == index) else {
                let pixels = image.pixels().map_err(|cause| EngineError::Setup(cause.message))?;
                self.open = Some((index, model.begin_image(image.grid(), &|place, out| pixels.patch(place, out))?));
                return Ok(());
            };
            if model.advance_image(pass)? {
                return Ok(());
            }
            model.place_image(pass, image.rows.start, segment)?;
        }
        self.open.take_if(|_| image.rows.end <= positions.end);
        self.unseen.start += 1;
        Ok(())
    }
}
