//! The HTTP contract, `openapi.json`, and checks of JSON against its schemas.

mod no_effect;
mod request;
mod schema;
mod violation;

pub use request::{RequestSchema, drop_nulls};
pub use schema::Schema;
pub use violation::{Violation, excerpt};

/// The OpenAPI 3.1 document.
pub const DOCUMENT: &str = include_str!("../openapi.json");
