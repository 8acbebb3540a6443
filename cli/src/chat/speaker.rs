//! Who answers: a running server, or else a model of the chat's own. A second copy of a large one would not fit.

use std::time::Duration;

use deltafin_engine::{Listener, Options, Source, Survey, matching};
use serde_json::Value;

use super::local::Local;
use super::remote::Remote;
use crate::Result;
use crate::client::{Health, ServerArgs};
use crate::model::ModelArgs;

const LOADING_POLL: Duration = Duration::from_millis(250);

pub trait Speaker {
    /// Answers a request of chat completions into the listener. Gives the finish reason.
    fn reply(&mut self, request: &Value, listener: &mut dyn Listener) -> Result<String>;
}

/// Any server will do, unless a model is `asked` for.
pub fn find(server: &ServerArgs, model: &ModelArgs, asked: Option<&str>) -> Result<Box<dyn Speaker>> {
    let client = server.client();
    let options = Options { model: asked.map(String::from).or(model.options().model), ..model.options() };
    let mut health = client.health();
    if matches!(health, Health::Loading) {
        tracing::info!("{} is loading its model", client.url);
    }
    while asked.is_some() && matches!(health, Health::Loading) {
        std::thread::sleep(LOADING_POLL);
        health = client.health();
    }
    let lack = match health {
        Health::Loading => return Ok(Box::new(Remote(client))),
        Health::Serving(name) if asked.is_none_or(|asked| is_served_as(asked, &options, &name)) => {
            client.get("/v1/models")?;
            tracing::info!("chatting with {} at {}", name.escape_debug(), client.url);
            return Ok(Box::new(Remote(client)));
        }
        Health::Failing(cause) => return Err(format!("the server at {} can't be used: {cause}", client.url).into()),
        Health::Serving(name) => format!("{} serves {}", client.url, name.escape_debug()),
        Health::Absent(_) => format!("no server is running at {}", client.url),
    };
    if !server.is_this_machine() {
        return Err(format!("{lack}; leave out --host to load the model here").into());
    }
    tracing::info!("{lack}, so the model is loaded here");
    Ok(Box::new(Local::open(model, options)?))
}

fn is_served_as(asked: &str, options: &Options, served: &str) -> bool {
    let survey = || Survey::open(Source::find(options)?, options);
    asked == served
        || survey().map_or_else(|_| !matching(asked, [served]).is_empty(), |survey| survey.served_name() == served)
}
