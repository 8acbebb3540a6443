//! Weights, read in place from the published files.
//!
//! A [`Store`] is a model's folder and its further drives. The model declares what it needs in a [`Manifest`], which
//! checks each tensor against the shards' headers. That gives the [`Catalog`] of every copy of every weight, and from it
//! the [`Trunk`], which lends the weights that every pass uses, and the [`Experts`], which are read as they are routed to.

mod catalog;
mod checkpoint;
mod checksums;
mod config;
mod error;
mod experts;
mod files;
mod fingerprints;
mod footprint;
mod header;
mod hub;
mod inspect;
mod installed;
mod legacy;
mod macos;
mod manifest;
mod place;
mod read;
mod records;
mod residency;
mod setup;
mod store;
mod trunk;
mod usage;

pub use catalog::Catalog;
pub use config::Config;
pub use error::StorageError;
pub use experts::{CacheRoom, Experts, Fetch, Residents};
pub use files::{free_space, write_whole};
pub use footprint::{Footprint, Size};
pub use hub::{DSPARK_REPO, K3_REPO, K31_REPO, QWEN_REPOS, Repo, cached_models};
pub use inspect::probe_folder;
pub use installed::{Holding, Installed, InstalledFile};
pub use macos::{StayAwake, leave_out_of_backups};
pub use manifest::{ExpertShape, Manifest, Occasional, Weight, Weights};
pub use place::{Placement, Share};
pub use read::{DriveGauge, DriveTraffic, Traffic, release_heap};
pub use residency::Residency;
pub use setup::{EarlierTower, Setup, Warming};
pub use store::Store;
pub use trunk::Trunk;
pub use usage::{Trace, Usage};

type Result<T> = std::result::Result<T, StorageError>;

/// Hears of each further number of bytes done, from any thread.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);
