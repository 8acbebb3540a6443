//! Recent responses, for `previous_response_id` and `item_reference`. They are kept in memory only.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use deltafin_openapi::excerpt;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::ApiError;

const MOST_RESPONSES: usize = 1024;
const ITEM_OVERHEAD: usize = 48;

/// An item's JSON.
pub type ItemText = Arc<str>;

struct Stored {
    id: String,
    input: Vec<ItemText>,
    /// Each with its id.
    output: Vec<(String, ItemText)>,
    bytes: usize,
}

pub struct ResponseStore {
    /// The last used first.
    responses: Mutex<VecDeque<Stored>>,
    room: usize,
}

#[derive(Deserialize)]
struct Asked<'a> {
    previous_response_id: Option<String>,
    #[serde(borrow)]
    input: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Reference {
    r#type: String,
    id: String,
}

fn bytes<'a>(items: impl IntoIterator<Item = &'a ItemText>) -> usize {
    items.into_iter().map(|item| item.len() + ITEM_OVERHEAD).sum()
}

fn not_stored(param: &str, id: &str) -> ApiError {
    let message = format!(
        "`{param}` names `{}`, which is not stored here: only recent responses are, until the server stops. Send the \
         whole conversation in `input`",
        excerpt(id)
    );
    ApiError::invalid(message).with_param(param).with_code("previous_response_not_found")
}

impl ResponseStore {
    pub fn new(room: usize) -> Self {
        Self { responses: Mutex::default(), room }
    }

    fn responses(&self) -> MutexGuard<'_, VecDeque<Stored>> {
        self.responses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether there is room for it at all.
    pub fn keep(&self, id: &str, input: Vec<ItemText>, output: Vec<(String, ItemText)>) -> bool {
        let bytes = bytes(input.iter().chain(output.iter().map(|(_, item)| item)));
        if bytes > self.room {
            return false;
        }
        let mut responses = self.responses();
        responses.push_front(Stored { id: id.into(), input, output, bytes });
        while responses.len() > MOST_RESPONSES || responses.iter().map(|kept| kept.bytes).sum::<usize>() > self.room {
            responses.pop_back();
        }
        true
    }

    /// All the items that a body stands for: its own, and the stored ones that it names.
    pub fn input_of(&self, body: &str) -> Result<Vec<ItemText>, ApiError> {
        let unreadable = |error| ApiError::invalid(format!("the body is not valid JSON: {error}"));
        let Asked { previous_response_id, input } = serde_json::from_str(body).map_err(unreadable)?;
        let mut items = previous_response_id.map_or(Ok(Vec::new()), |id| self.conversation(&id))?;
        let input = input.map_or("[]", RawValue::get);
        if input.starts_with('"') {
            items.push(format!(r#"{{"role":"user","content":{input}}}"#).into());
            return Ok(items);
        }
        let mut recalled = 0;
        for (index, item) in serde_json::from_str::<Vec<&RawValue>>(input).map_err(unreadable)?.into_iter().enumerate()
        {
            let reference = serde_json::from_str(item.get()).ok();
            let Some(Reference { id, .. }) = reference.filter(|item: &Reference| item.r#type == "item_reference")
            else {
                items.push(item.get().into());
                continue;
            };
            let stored = self.item(&id).ok_or_else(|| not_stored(&format!("input[{index}].id"), &id))?;
            recalled += bytes([&stored]);
            if recalled > self.room {
                return Err(ApiError::too_large("`input` refers to more than is stored".into()).with_param("input"));
            }
            items.push(stored);
        }
        Ok(items)
    }

    fn conversation(&self, id: &str) -> Result<Vec<ItemText>, ApiError> {
        let mut responses = self.responses();
        let found = responses.iter().position(|stored| stored.id == id).and_then(|index| responses.remove(index));
        let stored = found.ok_or_else(|| not_stored("previous_response_id", id))?;
        let items = stored.input.iter().chain(stored.output.iter().map(|(_, item)| item)).cloned().collect();
        responses.push_front(stored);
        Ok(items)
    }

    fn item(&self, id: &str) -> Option<ItemText> {
        let responses = self.responses();
        responses.iter().flat_map(|stored| &stored.output).find(|(own, _)| own == id).map(|(_, item)| item.clone())
    }
}
