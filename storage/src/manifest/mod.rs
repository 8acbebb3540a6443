//! What a model needs from its checkpoint.

mod expert_layers;

use std::sync::Arc;

use deltafin_kernels::{Device, Format};

use crate::catalog::{ExpertLayer, Kind, LooseFiles, Piece, Span, Stored};
use crate::checkpoint::Checkpoint;
use crate::read::{Access, Readers, slab_len};
use crate::trunk::{self, Member, ROW_CACHE_BYTES, int8};
use crate::{CacheRoom, Catalog, Experts, Footprint, Residency, Result, StorageError, Store, Trunk, experts};
pub use expert_layers::ExpertShape;

/// Fifty times K3's.
const MAX_PIECES: usize = 1 << 22;
const LEAST_PACKED_TRUNK: u64 = 128 << 20;

/// The name under which the [`Trunk`] lends a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Weight {
    pub(crate) group: usize,
    pub(crate) index: usize,
}

/// A tensor that few passes need. It stays on disk, and is [read](Trunk::read) each time.
#[derive(Clone, Copy)]
pub struct Occasional {
    pub(crate) piece: usize,
    pub(crate) stored: Stored,
}

impl Occasional {
    pub fn bytes(&self) -> u64 {
        self.stored.values().len() as u64
    }
}

/// Declaring a tensor checks that it is listed, and of the right shape. Nothing but headers is read.
#[derive(Default)]
pub struct Manifest {
    /// Without one, every tensor is taken to be there, one after another.
    source: Option<(Store, Checkpoint)>,
    imagined: u64,
    loose_files: LooseFiles,
    pieces: Vec<Piece>,
    groups: Vec<Vec<Member>>,
    layers: Vec<ExpertLayer>,
}

impl Manifest {
    pub fn open(store: &Store) -> Result<Self> {
        Ok(Self {
            source: Some((store.clone(), Checkpoint::open(store)?)),
            loose_files: LooseFiles::list(store)?,
            ..Self::default()
        })
    }

    /// Every tensor that there is, for installing a drafter that can be declared only beside its model.
    pub fn of_everything(store: &Store) -> Result<Weights> {
        let mut manifest = Self::open(store)?;
        let spans =
            manifest.source.iter().flat_map(|(_, checkpoint)| checkpoint.spans()).filter(|(_, span)| span.len > 0);
        let is_plain = |(name, _): &(&str, Span)| crate::hub::is_plain(name);
        manifest.pieces = spans
            .filter(is_plain)
            .map(|(name, span)| manifest.loose_files.piece(name.into(), Kind::Tensor, [span].into()))
            .collect();
        manifest.complete(|_| false, false)
    }

    /// The weights declared from here on are used together, and so stay in memory or are streamed together. A pass must
    /// use the groups in this order.
    pub fn start_group(&mut self) {
        self.groups.push(Vec::new());
    }

    /// A tensor of the trunk, as a matrix whose rows are its first dimension. A vector is one row.
    pub fn weight(&mut self, name: &str, shape: &[usize]) -> Result<Weight> {
        self.member(name, shape, |_, _| Kind::Tensor, false)
    }

    /// A matrix that is only ever multiplied by, and which `--spine int8` rounds.
    pub fn projection(&mut self, name: &str, outputs: usize, inputs: usize) -> Result<Weight> {
        self.member(name, &[outputs, inputs], |_, _| Kind::Tensor, true)
    }

    /// A matrix of which a pass needs only [some rows](Trunk::rows). A large one stays on disk.
    pub fn table(&mut self, name: &str, rows: usize, cols: usize) -> Result<Weight> {
        let kind = |len, row_bytes| if len > ROW_CACHE_BYTES { Kind::Table { row_bytes } } else { Kind::Tensor };
        self.member(name, &[rows, cols], kind, false)
    }

    /// A vector that may be longer than its `least` values.
    pub fn padded_vector(&mut self, name: &str, least: usize) -> Result<Weight> {
        let stored = self
            .source
            .as_mut()
            .map(|(_, checkpoint)| checkpoint.with_tensor(name, |tensor| Ok(tensor.entry.shape.first().copied())));
        self.weight(name, &[(stored.transpose()?.flatten().unwrap_or(0) as usize).max(least)])
    }

    /// A tensor outside the trunk. Unless the model is being installed, some drive must have it now.
    pub fn occasional(&mut self, name: &str, shape: &[usize]) -> Result<Occasional> {
        let (format, span) = self.span(name, shape, false)?;
        let mut piece = self.loose_files.piece(name.into(), Kind::Tensor, [span].into());
        if let Some((store, checkpoint)) = &self.source {
            let shard = &checkpoint.shards[span.shard];
            let is_there = *piece.loose.get_mut() != 0 || shard.copies.iter().any(|&(_, len)| len >= span.end());
            if !is_there && store.install.as_ref().is_none_or(|install| install.complete) {
                return Err(store.blame_an_absent_drive(name).unwrap_or_else(|| shard.should_hold(name)));
            }
        }
        self.pieces.push(piece);
        Ok(Occasional { piece: self.pieces.len() - 1, stored: Stored::of_shape(format, shape) })
    }

    /// For a part of [occasional](Self::occasional) tensors that the model can do without. After an error, none of them
    /// has been declared.
    pub fn optionally<T, E>(
        &mut self,
        declare: impl FnOnce(&mut Self) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        let before = self.pieces.len();
        declare(self).inspect_err(|_| self.pieces.truncate(before))
    }

    /// Every tensor whose name `is_weight` must have been declared by now.
    pub fn refuse_undeclared(&self, is_weight: impl Fn(&str) -> bool) -> Result<()> {
        self.source.as_ref().map_or(Ok(()), |(_, checkpoint)| checkpoint.refuse_undeclared(is_weight))
    }

    fn member(&mut self, name: &str, shape: &[usize], kind: fn(u64, u64) -> Kind, may_round: bool) -> Result<Weight> {
        let (format, span) = self.span(name, shape, false)?;
        let stored = Stored::of_shape(format, shape);
        let member = Member { piece: self.pieces.len(), stored, may_round, packing: None, original: None };
        self.pieces.push(self.loose_files.piece(
            name.into(),
            kind(span.len, format.bytes(stored.cols) as u64),
            [span].into(),
        ));
        if self.groups.is_empty() {
            self.start_group();
        }
        let group = self.groups.len() - 1;
        self.groups[group].push(member);
        Ok(Weight { group, index: self.groups[group].len() - 1 })
    }

    /// A tensor of bytes, or else of floats, whose format it also gives.
    fn span(&mut self, name: &str, shape: &[usize], of_bytes: bool) -> Result<(Format, Span)> {
        let Some((_, checkpoint)) = &mut self.source else {
            let len =
                shape.iter().fold(if of_bytes { 1 } else { 2 }, |len: u64, &size| len.saturating_mul(size as u64));
            self.imagined =
                Some(self.imagined.saturating_add(len)).filter(|&all| all < 1 << 50).ok_or_else(too_large)?;
            return Ok((Format::Bf16, Span { shard: 0, offset: self.imagined - len, len }));
        };
        checkpoint.with_tensor(name, |tensor| {
            let (format, item_bytes) = match (&*tensor.entry.dtype, of_bytes) {
                ("U8", true) => (Format::Mxfp4, 1),
                ("BF16", false) => (Format::Bf16, 2),
                ("F32", false) => (Format::F32, 4),
                (other, true) => return Err(tensor.complain(format_args!("is {other}, but must be U8"))),
                (other, false) => {
                    return Err(tensor.complain(format_args!("is {other}, but only BF16 and F32 are implemented")));
                }
            };
            Ok((format, tensor.claim(shape, item_bytes)?))
        })
    }

    /// Ends the declarations: every tensor whose name `is_weight` must have been declared, and all must be somewhere.
    pub fn complete(self, is_weight: impl Fn(&str) -> bool, int8: bool) -> Result<Weights> {
        let Self { source, mut loose_files, mut pieces, mut groups, layers, .. } = self;
        let Some((store, mut checkpoint)) = source else {
            pieces.extend(int8::derive(int8, &mut groups, &pieces, &mut loose_files, [0; 32]));
            return Ok(Weights {
                footprint: footprint(&pieces, &groups, &layers),
                catalog: None,
                groups,
                identity: [0; 32],
            });
        };
        checkpoint.refuse_undeclared(is_weight)?;
        let mut catalog = Catalog::new(store, std::mem::take(&mut checkpoint.shards), pieces, layers)?;
        let never_zero =
            |member: &&Member| member.stored.rows > 1 || catalog.pieces[member.piece].name.ends_with("norm.weight");
        let never_zero = Vec::from_iter(groups.iter().flatten().filter(never_zero).map(|member| member.piece));
        catalog.take_fingerprints(&never_zero)?;
        let identity = catalog.own_identity(catalog.identity());
        catalog.pieces.extend(int8::derive(int8, &mut groups, &catalog.pieces, &mut loose_files, identity));
        Ok(Weights {
            footprint: footprint(&catalog.pieces, &groups, &catalog.layers),
            catalog: Some(Arc::new(catalog)),
            groups,
            identity,
        })
    }
}

fn too_large() -> StorageError {
    StorageError::Refused(format!(
        "config.json describes a model past the limits of {MAX_PIECES} experts and 1,024 TiB"
    ))
}

fn footprint(pieces: &[Piece], groups: &[Vec<Member>], layers: &[ExpertLayer]) -> Footprint {
    let is_table = |member: &&Member| matches!(pieces[member.piece].kind, Kind::Table { .. });
    let in_memory = |piece: &Piece| piece.spans.iter().map(|span| slab_len(span.len) as u64).sum::<u64>();
    let weights = |stored: &Stored| (stored.rows * stored.cols) as u64;
    let group = |group: &Vec<Member>| {
        group.iter().filter(|member| !is_table(member)).map(|member| in_memory(&pieces[member.piece])).sum()
    };
    let table = groups.iter().flatten().filter(is_table).map(|member| pieces[member.piece].len()).sum();
    let slot = pieces.iter().filter(|piece| piece.is_expert()).map(in_memory).max().unwrap_or(0);
    let layer = layers.first();
    Footprint {
        groups: groups.iter().map(group).collect(),
        staying: groups.iter().map(group).collect(),
        table,
        in_flight: experts::window(slot) as u64 * slot + if table > 0 { 2 * ROW_CACHE_BYTES } else { 0 },
        expert_layers: layers.len(),
        experts_per_layer: layer.map_or(0, |layer| layer.pieces.len()),
        experts_per_row: layer.map_or(0, |layer| layer.per_row),
        slot,
        expert_bytes: layer.map_or(0, |layer| pieces[layer.pieces.start].len()),
        trunk_weights: groups
            .iter()
            .flatten()
            .filter(|member| !is_table(member))
            .map(|member| weights(&member.stored))
            .sum(),
        expert_weights: layer.map_or(0, |layer| layer.matrices.iter().map(weights).sum()),
    }
}

/// A model's weights, still on disk.
pub struct Weights {
    pub footprint: Footprint,
    pub identity: [u8; 32],
    catalog: Option<Arc<Catalog>>,
    pub(crate) groups: Vec<Vec<Member>>,
}

impl Weights {
    pub fn catalog(&self) -> Result<&Arc<Catalog>> {
        self.catalog
            .as_ref()
            .ok_or_else(|| StorageError::Refused("the model is not installed; see `deltafin setup`".into()))
    }

    /// Has the trunk's projections packed as they are loaded, if it is too large for the processor's caches. Should they
    /// then take more than the footprint says, loading fails with [`StorageError::Unpackable`].
    pub fn pack(&mut self) {
        self.pack_with(|_| Some(trunk::USUAL_SAVING));
    }

    /// The same, but a sample of each tensor decides whether it is packed, and what room it needs.
    pub fn pack_as_sampled(&mut self, device: &dyn Device) {
        let Some(catalog) = self.catalog.clone() else { return self.pack() };
        let access = Access::default();
        self.pack_with(|member| trunk::sample_saving(device, &catalog, &access, member));
    }

    fn pack_with(&mut self, saving: impl Fn(&Member) -> Option<f64>) {
        if self.footprint.trunk() <= LEAST_PACKED_TRUNK {
            return;
        }
        let Footprint { groups: stored, staying, .. } = &mut self.footprint;
        for (group, (stored, staying)) in self.groups.iter_mut().zip(stored.iter().zip(staying)) {
            group.iter_mut().filter(|member| member.may_pack()).for_each(|member| member.packing = saving(member));
            *staying = stored - group.iter().map(Member::expected_saving).sum::<u64>();
        }
    }

    /// Reads the part of the trunk that stays, and readies the expert cache.
    pub fn load(self, device: &Arc<dyn Device>, residency: &Residency, cache: CacheRoom) -> Result<(Trunk, Experts)> {
        let catalog = self.catalog()?;
        catalog.conflicts().for_each(|conflict| tracing::warn!("WARNING: {conflict}"));
        catalog.save_fingerprints();
        catalog.store.remove_unfinished();
        let readers = Arc::new(Readers::start(catalog.clone())?);
        int8::make_missing(&readers, &self.groups)?;
        Ok((
            Trunk::load(
                device,
                readers.clone(),
                self.groups,
                residency,
                self.footprint.in_flight.saturating_add(cache.memory),
            )?,
            Experts::new(device, readers, self.footprint.slot, cache),
        ))
    }
}
