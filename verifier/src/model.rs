use std::ops::Range;
use std::sync::Arc;

use deltafin_kernels::{Buffer, Device};
use deltafin_kv::{Keep, LayerShape, Mark, Segment, Sequence, Tile};
use deltafin_storage::{CacheRoom, Config, Experts, Manifest, Residency, Store, Trunk, Weights};

use crate::architecture::Architecture;
use crate::clock::{Clock, Stage};
use crate::decoder::{Decoder, Family};
use crate::k3::K3;
use crate::layer::{self, LayerStep};
use crate::stack::stacked;
use crate::vision::Tower;
use crate::{ImagePass, ModelError, Ops, PatchReader, Result, RowBytes, Sparsity, TowerShape, Watch};

const DEFAULT_TILE_ROWS: usize = 512;
const MODEL_TYPES: [&str; 6] = ["kimi_k3", "kimi_k31", "granitemoe", "qwen3", "qwen3_moe", "llama"];

/// What the rest of the engine needs to know of a model.
#[derive(Clone, Debug)]
pub struct Shape {
    pub vocab: usize,
    pub hidden: usize,
    /// Whether a pass can hand out the running sums that DSpark reads.
    pub has_taps: bool,
    pub max_context: usize,
    pub layers: Vec<LayerShape>,
    /// The most that one row's activations take during a pass.
    pub bytes_per_row: u64,
    /// The trunk's weights that are multiplied while a layer's experts are read.
    pub weights_beside_reads: u64,
}

/// A model whose config and headers have been checked, and whose weights are still on disk.
pub struct Blueprint {
    architecture: Box<dyn Architecture>,
    /// A tower that can't be used doesn't stop text.
    tower: Option<Result<Tower>>,
    pub weights: Weights,
}

impl Blueprint {
    /// With `int8`, the trunk's projections are rounded.
    pub fn open(store: &Store, int8: bool) -> Result<Self> {
        Self::declare(&store.config, Manifest::open(store)?, int8)
    }

    /// Goes by the type of model alone.
    pub fn implements(config: &Config) -> bool {
        config.text("model_type").is_ok_and(|kind| MODEL_TYPES.contains(&kind))
    }

    /// The sizes of a model whose files aren't here. It can't be loaded.
    pub fn imagine(config: &Config, int8: bool) -> Result<Self> {
        Self::declare(config, Manifest::default(), int8)
    }

    fn declare(config: &Config, mut manifest: Manifest, int8: bool) -> Result<Self> {
        let architecture: Box<dyn Architecture> = match config.text("model_type")? {
            "kimi_k3" | "kimi_k31" => Box::new(K3::declare(config, &mut manifest)?),
            "granitemoe" => Box::new(Decoder::declare(config, Family::GraniteMoe, &mut manifest)?),
            "qwen3" => Box::new(Decoder::declare(config, Family::Qwen3, &mut manifest)?),
            "qwen3_moe" => Box::new(Decoder::declare(config, Family::Qwen3Moe, &mut manifest)?),
            "llama" => Box::new(Decoder::declare(config, Family::Llama, &mut manifest)?),
            other => {
                let problem = format!("is {other:?}, but only {} are implemented", MODEL_TYPES.join(", "));
                return Err(config.complain("model_type", problem).into());
            }
        };
        let declare_tower = |manifest: &mut Manifest| Tower::declare(config, architecture.shape().hidden, manifest);
        let tower = config.has("vision_config").then(|| manifest.optionally(declare_tower));
        Ok(Self { weights: manifest.complete(|tensor| architecture.is_weight(tensor), int8)?, architecture, tower })
    }

    /// `None` if the config describes no vision tower, and an error if it is missing or can't be used.
    pub fn tower(&self) -> Option<std::result::Result<TowerShape, &ModelError>> {
        self.tower.as_ref().map(|tower| tower.as_ref().map(Tower::shape))
    }

    pub fn sparsity(&self) -> Option<Sparsity> {
        self.architecture.sparsity()
    }

    pub fn shape(&self) -> Shape {
        self.architecture.shape()
    }

    pub fn row_bytes(&self) -> RowBytes {
        self.architecture.row_bytes()
    }

    /// The operations of all layers' attention between one row and one token of its context.
    pub fn attention_operations(&self) -> u64 {
        self.architecture.attention_operations()
    }

    pub fn load(self, device: Arc<dyn Device>, residency: &Residency, cache: CacheRoom) -> Result<Model> {
        let (trunk, experts) = self.weights.load(&device, residency, cache)?;
        Ok(Model {
            shape: self.architecture.shape(),
            architecture: self.architecture,
            tower: self.tower.and_then(Result::ok),
            device,
            trunk,
            experts,
            clock: Clock::new(),
            tapped: Vec::new(),
            tile_rows: DEFAULT_TILE_ROWS,
        })
    }

    /// With all of the trunk in memory or on the card, and no expert cache.
    pub fn load_whole(self, device: Arc<dyn Device>, on_card: bool) -> Result<Model> {
        let residency = Residency::whole(&self.weights.footprint, on_card);
        self.load(device, &residency, CacheRoom::default())
    }
}

pub struct PassOutput {
    segment: Segment,
    /// The running sum after each tapped layer.
    pub taps: Vec<Buffer>,
}

pub struct Model {
    architecture: Box<dyn Architecture>,
    tower: Option<Tower>,
    shape: Shape,
    device: Arc<dyn Device>,
    trunk: Trunk,
    pub experts: Experts,
    clock: Clock,
    tapped: Vec<usize>,
    tile_rows: usize,
}

impl Model {
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// Chooses the layers whose running sums every pass hands out, if the model [has taps](Shape::has_taps).
    pub fn set_taps(&mut self, layers: &[usize]) {
        self.tapped = layers.to_vec();
    }

    /// Sets the most rows that an operation takes at once.
    pub fn set_tile_rows(&mut self, rows: usize) {
        self.tile_rows = rows.max(1);
    }

    /// Moves parts of the trunk between memory and the drives.
    pub fn rearrange_trunk(&mut self, residency: &Residency) -> Result<()> {
        Ok(self.trunk.rearrange(&self.device, residency)?)
    }

    fn ops(&self) -> Ops<'_> {
        Ops { device: &*self.device, trunk: &self.trunk }
    }

    pub fn new_sequence(&self) -> Result<Sequence> {
        Ok(Sequence::new(&*self.device, &self.shape.layers)?)
    }

    /// For reading `tokens`, at least one and all in the vocabulary, as the continuation of `sequence`. That stays as it
    /// was until the segment is committed.
    pub fn new_segment(&self, sequence: &Sequence, tokens: &[u32], keep: Keep) -> Segment {
        Segment::new(sequence, tokens, keep, self.tile_rows)
    }

    /// Embeds `tokens` in place of a new segment's own, which then only name its state and may be any numbers.
    pub fn embed_segment(&self, segment: &mut Segment, tokens: &[u32]) -> Result<()> {
        assert!(segment.layer == 0 && tokens.len() == segment.tokens().len());
        layer::embed(&*self.architecture, self.ops(), segment, tokens)
    }

    /// Starts an image of so many rows and columns of patches on its way through the [tower](Blueprint::tower).
    pub fn begin_image(&mut self, grid: [usize; 2], read_patch: PatchReader) -> Result<ImagePass> {
        self.in_tower(|tower, ops| tower.begin(ops, grid, read_patch))
    }

    /// Takes it through one block, and says whether there was one left. After an error it is as it was.
    pub fn advance_image(&mut self, image: &mut ImagePass) -> Result<bool> {
        self.in_tower(|tower, ops| tower.advance(ops, image))
    }

    /// Puts the rows of an image that has been through all the blocks into an [embedded](Self::embed_segment) segment,
    /// as far as that has its positions. They begin at `start`.
    pub fn place_image(&mut self, image: &ImagePass, start: usize, segment: &mut Segment) -> Result<()> {
        self.in_tower(|tower, ops| tower.project(ops, image, start, segment))
    }

    fn in_tower<T>(&mut self, work: impl FnOnce(&Tower, Ops) -> Result<T>) -> Result<T> {
        self.clock.start();
        let result = work(self.tower.as_ref().expect("a model with a tower"), self.ops());
        self.clock.lap(Stage::Dense, &self.trunk);
        result
    }

    /// Takes segments that are at the same layer through it, each with its sequence. A branch comes after its parent.
    /// After an error they are as they were.
    pub fn layer(&mut self, segments: &mut [(&mut Segment, &mut Sequence)]) -> Result<()> {
        let layer = segments[0].0.layer;
        assert!(segments.iter().all(|(segment, _)| segment.layer == layer));
        let step = LayerStep {
            architecture: &*self.architecture,
            ops: Ops { device: &*self.device, trunk: &self.trunk },
            layer,
            tile_rows: self.tile_rows,
            is_tapped: self.shape.has_taps && self.tapped.contains(&layer),
        };
        self.clock.start();
        step.run(segments, &mut self.experts, &mut self.clock)
    }

    /// The logits of some rows of segments that have been through every layer, one row after another.
    pub fn finish(&mut self, wanted: &[(&Segment, Range<usize>)]) -> Result<Vec<f32>> {
        self.clock.start();
        let device = &*self.device;
        let mut states = Vec::new();
        for (segment, rows) in wanted {
            for tile in segment.tiles.iter().filter(|tile| tile.rows.start < rows.end && rows.start < tile.rows.end) {
                let first = tile.rows.start;
                let own = rows.start.max(first) - first..rows.end.min(tile.rows.end) - first;
                let mut streams = Vec::new();
                for stream in &tile.streams {
                    streams.push(device.rows(&*stream.load(device)?, own.clone())?);
                }
                states.push(self.architecture.finish(self.ops(), &Vec::from_iter(&streams))?);
            }
        }
        if states.is_empty() {
            return Ok(Vec::new());
        }
        let logits = device.download(&self.head(&stacked(device, states)?)?)?;
        self.clock.lap(Stage::Head, &self.trunk);
        Ok(logits)
    }

    /// Keeps the first `rows` rows of a segment and forgets the rest. Its tiles come back for their [taps](Self::taps).
    pub fn commit_segment(
        &mut self,
        sequence: &mut Sequence,
        segment: Segment,
        rows: usize,
    ) -> Result<(Vec<Mark>, Vec<Tile>)> {
        self.clock.start();
        let marks = segment.extension.commit(&*self.device, sequence, rows)?;
        self.clock.lap(Stage::Commit, &self.trunk);
        Ok((marks, segment.tiles))
    }

    /// A tile's running sum after each tapped layer.
    pub fn taps(&self, tile: &Tile) -> Result<Vec<Buffer>> {
        let mut rising = self.tapped.clone();
        rising.sort_unstable();
        rising.dedup();
        let taps = self.tapped.iter().filter_map(|layer| tile.taps.get(rising.partition_point(|other| other < layer)));
        taps.map(|tap| Ok(tap.load(&*self.device)?.into_owned())).collect()
    }

    /// Takes one [segment](Self::new_segment) through all the layers.
    pub fn pass(&mut self, sequence: &mut Sequence, tokens: &[u32], keep: Keep, watch: Watch) -> Result<PassOutput> {
        let mut segment = self.new_segment(sequence, tokens, keep);
        while watch(segment.layer).is_continue() {
            if segment.layer == self.shape.layers.len() {
                return self.output(segment);
            }
            self.layer(&mut [(&mut segment, sequence)])?;
        }
        Err(ModelError::Cancelled)
    }

    fn output(&self, segment: Segment) -> Result<PassOutput> {
        let mut by_tile = segment.tiles.iter().map(|tile| self.taps(tile)).collect::<Result<Vec<_>>>()?;
        let whole = |_| stacked(&*self.device, by_tile.iter_mut().map(|taps| taps.remove(0)).collect());
        let count = self.tapped.iter().filter(|&&layer| self.shape.has_taps && layer < segment.layer).count();
        Ok(PassOutput { taps: (0..count).map(whole).collect::<Result<_>>()?, segment })
    }

    /// The logits of some rows of a pass, one row after another.
    pub fn logits(&mut self, output: &PassOutput, rows: Range<usize>) -> Result<Vec<f32>> {
        self.finish(&[(&output.segment, rows)])
    }

    /// The embedding alone, for a drafter that shares it.
    pub fn embed(&self, tokens: &[u32]) -> Result<Buffer> {
        self.architecture.embed(self.ops(), tokens)
    }

    /// The head alone, without the final norm.
    pub fn head(&self, states: &Buffer) -> Result<Buffer> {
        self.architecture.logits(self.ops(), states)
    }

    /// Keeps the first `rows` rows of a pass and forgets the rest.
    pub fn commit(&mut self, sequence: &mut Sequence, output: PassOutput, rows: usize) -> Result<Vec<Mark>> {
        Ok(self.commit_segment(sequence, output.segment, rows)?.0)
    }

    /// The seconds that each stage of all passes has taken.
    pub fn times(&self) -> Vec<(&'static str, f64)> {
        self.clock.times()
    }
}
