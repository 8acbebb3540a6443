//! One binary, to save link time. Tests under `k3_files` and `granite` need downloaded files and are ignored by default.

mod files;
mod goldens;
mod granite;
mod guides;
mod images;
mod k3_files;
mod markup;
mod parser;
mod properties;
mod requests;
mod support;
mod templates;
mod tokenizer;
