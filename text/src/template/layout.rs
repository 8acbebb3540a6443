//! What may come next in a guided reply of a template model's.

use serde_json::{Map, Value, json};

use super::calls::{CLOSE_CALL, Family};
use super::{CLOSE_THINK, END_OF_REASONING, OPEN_THINK};
use crate::guide::{Demands, Function, JsonMatcher, Layout, Place, Progress, Schemas, Stage, Text, When, schema};
use crate::{Codec, Specials, TextError};

pub struct MarkupLayout {
    family: Option<Family>,
    thinks: bool,
    demands: Demands,
    /// What follows a call's opening, if that is held. It is JSON in every family.
    calls: Option<JsonMatcher>,
}

/// A call of any of the functions, or for Granite a list of such.
fn schema_of_calls(functions: &[Function], holds_arguments: bool, family: Family) -> Value {
    let mut definitions = Map::new();
    let mut options = Vec::new();
    for (index, function) in functions.iter().enumerate() {
        let name = index.to_string();
        let own = function.held_to.as_ref().filter(|_| holds_arguments);
        definitions.insert(name.clone(), own.map_or(json!({"type": "object"}), |own| schema::moved(own, &name).0));
        options.push(json!({
            "type": "object",
            "properties": {"name": {"const": function.name}, "arguments": {"$ref": format!("#/$defs/{name}")}},
            "required": ["name", "arguments"],
            "additionalProperties": false,
        }));
    }
    match family {
        Family::Granite => json!({"type": "array", "minItems": 1, "items": {"anyOf": options}, "$defs": definitions}),
        Family::Qwen | Family::QwenCoder => json!({"anyOf": options, "$defs": definitions}),
    }
}

impl MarkupLayout {
    pub fn new(family: Option<Family>, thinks: bool, demands: Demands, schemas: &mut Schemas) -> Self {
        let compile = |family| {
            schemas.compile_padded(&schema_of_calls(&demands.functions, true, family)).ok().or_else(|| {
                schemas.give_up("parameters");
                schemas.compile_padded(&schema_of_calls(&demands.functions, false, family)).ok()
            })
        };
        let calls = family.filter(|_| demands.holds_calls() && !demands.functions.is_empty()).and_then(compile);
        Self { family, thinks, demands, calls }
    }

    fn openings(&self) -> &'static [&'static str] {
        self.family.map_or(&[], Family::openings)
    }

    fn is_answer_free(&self) -> bool {
        !self.demands.call_required && self.demands.answer.is_none()
    }

    /// Plain text, in which the model may spell a call's opening.
    fn free_text(&self, openings: &[&'static str], codec: &Codec) -> Stage {
        let mut stage = Stage::new(Text::Plain);
        let to = (!self.demands.functions.is_empty()).then_some(Place::Calls);
        if self.demands.holds_calls() {
            stage.watched.extend(openings.iter().map(|&opening| (opening, to)));
        } else if self.demands.only_limit_reasoning() {
            stage.otherwise = Some(Box::new(Stage::new(Text::Anything)));
        }
        if self.is_answer_free() {
            stage.may_stop(codec);
        }
        stage
    }
}

impl Layout for MarkupLayout {
    fn stage(&self, place: Place, progress: &Progress, codec: &Codec) -> Result<Stage, TextError> {
        let spelt = |text: &str| codec.tokenizer().encode(text, Specials::Allowed);
        let may_think = self.thinks && !progress.has_reasoned;
        let mut stage = Stage::new(Text::Nothing);
        match place {
            Place::Reasoning => {
                stage = self.free_text(self.family.map_or(&[], Family::openings_of_lines), codec);
                stage.budget = self.demands.reasoning_budget;
                stage.watched.push((CLOSE_THINK, Some(Place::AfterReasoning)));
            }
            Place::OutOfBudget => stage.exit(spelt(END_OF_REASONING)?, When::Always, Place::Answer),
            Place::AfterReasoning if !self.is_answer_free() => {
                stage.exit(spelt("\n\n")?, When::Always, Place::Answer);
                stage.otherwise = Some(Box::new(self.stage(Place::Answer, progress, codec)?));
            }
            Place::AfterReasoning | Place::Answer if self.is_answer_free() => {
                stage = self.free_text(self.openings(), codec);
                stage.watched.extend(may_think.then_some((OPEN_THINK, Some(Place::Reasoning))));
            }
            Place::Answer => {
                if let Some(answer) = self.demands.answer.as_ref().filter(|_| !self.demands.call_required) {
                    stage.text = Text::Json(answer.clone());
                    stage.may_stop(codec);
                }
                if may_think {
                    stage.exit(spelt(OPEN_THINK)?, When::Empty, Place::Reasoning);
                }
                for opening in self.openings().iter().filter(|_| !self.demands.functions.is_empty()) {
                    stage.exit(spelt(opening)?, When::Empty, Place::Calls);
                }
            }
            Place::Calls => {
                stage.text = self.calls.clone().map_or(Text::Anything, Text::Json);
                match self.family {
                    Some(Family::Granite) => stage.may_stop(codec),
                    _ => stage.exit(spelt(CLOSE_CALL)?, When::Whole, Place::AfterCall),
                }
            }
            Place::AfterCall => {
                stage.may_stop(codec);
                stage.exit(spelt(&format!("\n{}", self.openings()[0]))?, When::Always, Place::Calls);
            }
            _ => {}
        }
        Ok(stage)
    }
}
