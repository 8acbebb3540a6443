//! `deltafin status`: what a running server is doing.

use std::time::Duration;

use deltafin_storage::Size;
use indicatif::HumanDuration;
use serde_json::Value;

use crate::Result;
use crate::client::{Health, ServerArgs};
use crate::console::line;

const RECENT_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Print the server's /status
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn status(args: &Args) -> Result<()> {
    let client = args.server.client();
    let status = match client.health() {
        Health::Serving(_) => client.get("/status")?,
        Health::Loading => return Err(format!("the server at {} is still loading its model", client.url).into()),
        Health::Failing(cause) => return Err(format!("the server at {} can't be used: {cause}", client.url).into()),
        Health::Absent(cause) => {
            let remedy = "start one with `deltafin serve`, or give its --host and --port";
            return Err(format!("no server is running at {}: {cause}; {remedy}", client.url).into());
        }
    };
    if args.json {
        return line(status);
    }
    describe(&client.url, &status).iter().try_for_each(|(topic, text)| line(format_args!("{topic:9}{text}")))
}

fn describe(url: &str, status: &Value) -> Vec<(&'static str, String)> {
    let (model, queue, totals) = (&status["model"], &status["queue"], &status["totals"]);
    let (name, processors, context) = (words(&model["id"]), words(&model["processors"]), &model["context_length"]);
    let mut lines = vec![
        ("server", format!("{url}, up for {}", duration(&status["uptime"]))),
        ("model", format!("{name} on {processors}; context {context} tokens")),
        (
            "queue",
            format!("{} running of {}, {} waiting", queue["running_requests"], queue["parallel"], queue["waiting"]),
        ),
    ];
    lines.extend(items(&status["running"]).map(|request| ("running", running(request))));
    let shares =
        [("cache", "cache_hits", "experts_needed", "of experts found"), ("drafts", "accepted", "drafted", "accepted")];
    for (topic, part, whole, what) in shares.into_iter().filter(|share| number(&totals[share.2]) > 0.0) {
        lines.push((topic, format!("{:.0}% {what}", 100.0 * number(&totals[part]) / number(&totals[whole]))));
    }
    let drive =
        |drive: &Value| format!("{} read from {}", Size(number(&drive["bytes_read"]) as u64), words(&drive["path"]));
    lines.extend(items(&status["drives"]).map(|one| ("drive", drive(one))));
    lines.extend(items(&status["requests"]).take(RECENT_SHOWN).map(|request| ("ended", ended(request))));
    lines
}

fn running(request: &Value) -> String {
    let (prompt, tokens) = (&request["prompt"], &request["completion_tokens"]);
    let reused = request["cached_tokens"].as_u64().map_or(String::new(), |tokens| format!(" ({tokens} reused)"));
    let doing = if prompt.is_object() {
        let left = if prompt["seconds_left"].is_null() {
            String::new()
        } else {
            format!(", {} left", duration(&prompt["seconds_left"]))
        };
        format!(
            "reading, {:.0}%, layer {} of {}{left}",
            100.0 * number(&prompt["done"]),
            prompt["layer"],
            prompt["layers"]
        )
    } else {
        let speed =
            request["tokens_per_second"].as_f64().map_or(String::new(), |speed| format!(" at {speed:.2} a second"));
        format!("writing, {tokens} tokens{speed}")
    };
    let deserted = if request["client_left"] == true { "; its client has left" } else { "" };
    format!("{}: {} prompt tokens{reused}; {doing}{deserted}", words(&request["id"]), request["prompt_tokens"])
}

fn ended(request: &Value) -> String {
    let outcome = match request["finish"].as_str() {
        Some(finish) => {
            let [prompt, cached, written] =
                ["prompt", "cached", "completion"].map(|kind| &request[format!("{kind}_tokens")]);
            format!("{prompt} prompt tokens ({cached} reused), {written} written; {}", finish.escape_debug())
        }
        None => format!("{} {}", request["status"], words(&request["code"])),
    };
    format!("{} in {}: {}", words(&request["route"]), duration(&request["seconds"]), outcome.trim_end())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Without what a terminal would obey.
fn words(text: &Value) -> String {
    text.as_str().unwrap_or_default().replace(char::is_control, " ")
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(0.0)
}

fn duration(seconds: &Value) -> HumanDuration {
    HumanDuration(Duration::try_from_secs_f64(number(seconds)).unwrap_or_default())
}
