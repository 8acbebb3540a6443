//! How large a schema becomes in the compiler, which copies all that stands beside some alternatives into each of them.

use std::collections::HashMap;

use serde_json::Value;

use super::schema::asks_only;

/// Both saturate.
#[derive(Clone, Copy)]
struct Extent {
    alternatives: usize,
    values: usize,
}

impl Extent {
    const LEAF: Self = Self { alternatives: 1, values: 1 };

    fn and(self, other: Self) -> Self {
        let copies = [self.values.saturating_mul(other.alternatives), other.values.saturating_mul(self.alternatives)];
        Self {
            alternatives: self.alternatives.saturating_mul(other.alternatives),
            values: copies[0].saturating_add(copies[1]),
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            alternatives: self.alternatives.saturating_add(other.alternatives),
            values: self.values.saturating_add(other.values),
        }
    }
}

struct Estimate<'a> {
    root: &'a Value,
    targets: HashMap<&'a str, Extent>,
}

pub fn expanded_values(root: &Value) -> usize {
    Estimate { root, targets: HashMap::new() }.of(root, false).values
}

impl<'a> Estimate<'a> {
    /// A reference is followed only where it `is_joined` to something else.
    fn of(&mut self, value: &'a Value, is_joined: bool) -> Extent {
        let mut own = Extent::LEAF;
        let mut parts = Vec::new();
        let is_joined_here = |keyword: &str| is_joined || !asks_only(value, &[keyword]);
        for (keyword, inner) in value.as_object().into_iter().flatten() {
            match (keyword.as_str(), inner) {
                ("allOf", Value::Array(all)) => {
                    let is_joined = all.len() > 1 || is_joined_here(keyword);
                    parts.extend(all.iter().map(|part| self.of(part, is_joined)));
                }
                ("anyOf" | "oneOf", Value::Array(options)) => {
                    let is_joined = is_joined_here(keyword);
                    parts.extend(options.iter().map(|option| self.of(option, is_joined)).reduce(Extent::or));
                }
                ("$ref", Value::String(target)) if is_joined_here(keyword) => parts.push(self.target(target)),
                // Definitions are copied nowhere.
                ("$defs" | "definitions", _) => {}
                _ => own.values = own.values.saturating_add(self.of(inner, false).values),
            }
        }
        for item in value.as_array().into_iter().flatten() {
            own.values = own.values.saturating_add(self.of(item, false).values);
        }
        let mut whole = parts.into_iter().fold(own, Extent::and);
        for definitions in ["$defs", "definitions"].into_iter().filter_map(|keyword| value.get(keyword)) {
            whole.values = whole.values.saturating_add(self.of(definitions, false).values);
        }
        whole
    }

    fn target(&mut self, pointer: &'a str) -> Extent {
        if !self.targets.contains_key(pointer) {
            // A cycle finds this.
            self.targets.insert(pointer, Extent::LEAF);
            let target = pointer.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
            let extent = target.map_or(Extent::LEAF, |target| self.of(target, true));
            self.targets.insert(pointer, extent);
        }
        self.targets[pointer]
    }
}
