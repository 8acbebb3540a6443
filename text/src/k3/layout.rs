//! What may come next in a guided reply of K3's. It may skip a tag where the parser can do without it.

use super::Markers;
use super::parameters::Parameters;
use super::writer::{Writer, Written};
use crate::guide::{Demands, Layout, Place, Progress, Schemas, Stage, Text, When};
use crate::{Codec, TextError};

pub struct TagLayout {
    markers: Markers,
    demands: Demands,
    /// Of each of the functions that may be called.
    parameters: Vec<Parameters>,
}

/// Adds the ways out of one stage.
struct Exits<'a> {
    stage: Stage,
    codec: &'a Codec,
    markers: Markers,
}

impl Exits<'_> {
    fn add(&mut self, when: When, to: Place, write: impl FnOnce(&mut Writer) -> Written) -> Written {
        let mut out = Writer::new(self.codec.tokenizer(), self.markers);
        write(&mut out)?;
        self.stage.exit(out.ids, when, to);
        Ok(())
    }

    fn open(&mut self, tag: &str, to: Place) -> Written {
        self.add(When::Always, to, |out| out.open(tag, &[]))
    }

    fn close(&mut self, tag: &str, to: Place) -> Written {
        self.add(When::Whole, to, |out| out.close(tag))
    }

    /// Closing tags would tell nobody anything, so the first marker of one is enough.
    fn end(&mut self) {
        self.stage.exit(vec![self.markers.close], When::Whole, Place::Over);
        self.stage.may_stop(self.codec);
    }
}

impl TagLayout {
    pub fn new(markers: Markers, demands: Demands, schemas: &mut Schemas) -> Self {
        let parameters = demands.functions.iter().map(|function| Parameters::new(function, schemas)).collect();
        Self { markers, demands, parameters }
    }

    fn may_call(&self) -> bool {
        !self.demands.functions.is_empty()
    }

    fn reasoning(&self, exits: &mut Exits) -> Written {
        let Demands { call_required, answer, .. } = &self.demands;
        exits.stage.text = Text::Plain;
        exits.stage.budget = self.demands.reasoning_budget;
        if self.demands.only_limit_reasoning() {
            exits.stage.otherwise = Some(Box::new(Stage::new(Text::Anything)));
            return Ok(());
        }
        exits.close("think", Place::AfterReasoning)?;
        exits.open("response", Place::Answer)?;
        if self.may_call() {
            exits.open("tools", Place::Calls)?;
        }
        if !call_required && answer.is_none() {
            exits.close("response", Place::AfterAnswer)?;
            exits.close("message", Place::Over)?;
            exits.stage.may_stop(exits.codec);
        }
        Ok(())
    }

    fn answer(&self, exits: &mut Exits) -> Written {
        let Demands { call_required, answer, .. } = &self.demands;
        let to_calls = |out: &mut Writer| out.close("response").and_then(|()| out.open("tools", &[]));
        if *call_required {
            exits.open("tools", Place::Calls)?;
            return exits.add(When::Always, Place::Calls, to_calls);
        }
        exits.stage.text = answer.clone().map_or(Text::Plain, Text::Json);
        if self.may_call() && answer.is_none() {
            exits.stage.may_stop(exits.codec);
            exits.open("tools", Place::Calls)?;
            exits.close("message", Place::Over)?;
            return exits.close("response", Place::AfterAnswer);
        }
        // A call comes only in place of a formatted answer.
        if self.may_call() {
            exits.add(When::Empty, Place::Calls, to_calls)?;
            exits.add(When::Empty, Place::Calls, |out| out.open("tools", &[]))?;
        }
        exits.end();
        Ok(())
    }

    fn calls(&self, exits: &mut Exits, made: usize) -> Written {
        let index = (made + 1).to_string();
        for (tool, function) in self.demands.functions.iter().enumerate() {
            exits.add(When::Always, Place::Call(tool), |out| {
                out.open("call", &[("tool", &function.name), ("index", &index)])
            })?;
        }
        if made > 0 {
            exits.end();
        }
        Ok(())
    }

    fn arguments(&self, exits: &mut Exits, progress: &Progress) -> Written {
        let open_json = |out: &mut Writer| out.open("json", &[("type", "object")]);
        match &self.parameters[progress.tool] {
            Parameters::Loose => {
                exits.add(When::Whole, Place::ArgumentHeader, |out| {
                    out.ids.push(self.markers.open);
                    out.text("argument")
                })?;
                exits.add(When::Whole, Place::WholeArguments, open_json)?;
                exits.close("call", Place::Calls)
            }
            Parameters::Whole(_) => exits.add(When::Whole, Place::WholeArguments, open_json),
            Parameters::Listed(properties) => {
                let mut open = properties.iter().enumerate().filter(|(index, _)| !progress.given.contains(index));
                for (index, property) in open.clone() {
                    for &kind in &property.kinds {
                        let value = Place::Value { property: index, is_string: kind == "string" };
                        exits.add(When::Whole, value, |out| {
                            out.open("argument", &[("key", &property.key), ("type", kind)])
                        })?;
                    }
                }
                if open.any(|(_, property)| property.is_required) { Ok(()) } else { exits.close("call", Place::Calls) }
            }
        }
    }

    fn value(&self, tool: usize, property: usize, is_string: bool) -> Result<Text, TextError> {
        let Parameters::Listed(properties) = &self.parameters[tool] else { return Ok(Text::Plain) };
        match properties[property].value.clone() {
            Some(matcher) if is_string => Text::unquoted(matcher),
            matcher => Ok(matcher.map_or(Text::Plain, Text::Json)),
        }
    }
}

impl Layout for TagLayout {
    fn stage(&self, place: Place, progress: &Progress, codec: &Codec) -> Result<Stage, TextError> {
        let mut exits = Exits { stage: Stage::new(Text::Nothing), codec, markers: self.markers };
        match place {
            Place::Reasoning => self.reasoning(&mut exits)?,
            Place::OutOfBudget => exits.add(When::Always, Place::Answer, |out| {
                out.close("think")?;
                out.open("response", &[])
            })?,
            Place::AfterReasoning => {
                exits.open("response", Place::Answer)?;
                if self.may_call() {
                    exits.open("tools", Place::Calls)?;
                }
                if !self.demands.call_required {
                    exits.stage.otherwise = Some(Box::new(self.stage(Place::Answer, progress, codec)?));
                }
            }
            Place::Answer if self.demands.only_limit_reasoning() => exits.stage.text = Text::Anything,
            Place::Answer => self.answer(&mut exits)?,
            Place::AfterAnswer => {
                exits.end();
                if self.may_call() {
                    exits.open("tools", Place::Calls)?;
                }
            }
            Place::Calls => self.calls(&mut exits, progress.calls)?,
            Place::Call(_) | Place::Arguments => self.arguments(&mut exits, progress)?,
            Place::ArgumentHeader => {
                exits.stage.text = Text::Plain;
                let value = Place::Value { property: 0, is_string: true };
                exits.stage.exit(vec![self.markers.separator], When::Always, value);
            }
            Place::Value { property, is_string } => {
                exits.stage.text = self.value(progress.tool, property, is_string)?;
                exits.close("argument", Place::Arguments)?;
                self.arguments(&mut exits, progress)?;
            }
            Place::WholeArguments => {
                exits.stage.text = match &self.parameters[progress.tool] {
                    Parameters::Whole(matcher) => Text::Json(matcher.clone()),
                    _ => Text::Plain,
                };
                exits.add(When::Whole, Place::Calls, |out| out.close("json").and_then(|()| out.close("call")))?;
            }
            Place::AfterCall | Place::Over => {}
        }
        Ok(exits.stage)
    }
}
