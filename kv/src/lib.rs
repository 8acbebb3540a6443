//! What a sequence remembers of its tokens.
//!
//! A pass never changes that: it gathers an [`Extension`], of which any number of leading rows is then committed. So a
//! rejected draft, a cancelled pass and a failed read all leave no trace.

mod cache;
mod extension;
mod memo;
mod saved;
mod segment;
mod sequence;

pub use cache::RowCache;
pub use extension::{Extension, Keep, Mark};
pub use memo::Memo;
pub use saved::{Prefixes, Room};
pub use segment::{Activations, Segment, Tile};
pub use sequence::{DrafterRows, LayerShape, Sequence};
