//! Calling a running server, for `status` and `chat`.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::time::Duration;

use serde_json::Value;
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::Result;
use crate::serve::{DEFAULT_HOST, DEFAULT_PORT};

const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
/// A server that is up answers these at once, and is never silent for long in a stream.
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_SILENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// The server's address
    #[arg(long, default_value = DEFAULT_HOST)]
    host: String,
    /// The server's port
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// The server's key. Other users can see a flag, so prefer the variable
    #[arg(long, value_name = "KEY", env = "DELTAFIN_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    pub url: String,
    authorization: String,
}

pub enum Health {
    /// No server of ours listens there, for this reason.
    Absent(String),
    /// One may be there, but can't be used.
    Failing(String),
    Loading,
    /// With its model's name.
    Serving(String),
}

impl ServerArgs {
    pub fn is_this_machine(&self) -> bool {
        self.host.parse().map_or(self.host == "localhost", |host: IpAddr| host.is_loopback() || host.is_unspecified())
    }

    pub fn client(&self) -> Client {
        // The server's own config may name all of its machine's addresses.
        let host = match self.host.parse() {
            Ok(IpAddr::V4(address)) if address.is_unspecified() => "127.0.0.1".into(),
            Ok(IpAddr::V6(address)) if address.is_unspecified() => "[::1]".into(),
            Ok(IpAddr::V6(address)) => format!("[{address}]"),
            _ => self.host.clone(),
        };
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_PATIENCE))
            .timeout_per_read(Some(LONGEST_SILENCE));
        Client {
            agent: config.build().into(),
            url: format!("http://{host}:{}", self.port),
            authorization: self.api_key.as_ref().map_or(String::new(), |key| format!("Bearer {}", key.trim())),
        }
    }
}

fn json(response: &mut Response<Body>) -> Value {
    response.body_mut().read_to_vec().ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

impl Client {
    fn call(&self, path: &str) -> std::result::Result<Response<Body>, ureq::Error> {
        let request = self.agent.get(format!("{}{path}", self.url)).header("authorization", &self.authorization);
        request.config().timeout_global(Some(ANSWER_PATIENCE)).build().call()
    }

    pub fn health(&self) -> Health {
        match self.call("/health").map(|mut response| json(&mut response)) {
            Err(ureq::Error::Io(cause)) if cause.kind() == ErrorKind::ConnectionRefused => {
                Health::Absent(cause.to_string())
            }
            Err(cause @ ureq::Error::Protocol(_)) => Health::Absent(cause.to_string()),
            Err(cause) => Health::Failing(cause.to_string()),
            Ok(health) if health["error"]["code"] == "loading" => Health::Loading,
            Ok(health) => match (health["model"].as_str(), health["error"]["message"].as_str()) {
                (Some(model), _) => Health::Serving(model.into()),
                (_, Some(problem)) if health["error"]["code"] == "device_lost" => Health::Failing(problem.into()),
                (_, problem) => Health::Absent(problem.unwrap_or("another program answers there").into()),
            },
        }
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(json(&mut self.accepted(self.call(path))?))
    }

    pub fn post(&self, path: &str, name: &str, body: &Value) -> Result<Response<Body>> {
        let request = self.agent.post(format!("{}{path}", self.url)).header("authorization", &self.authorization);
        self.accepted(request.header("x-request-id", name).send(body.to_string()))
    }

    fn accepted(&self, sent: std::result::Result<Response<Body>, ureq::Error>) -> Result<Response<Body>> {
        let mut response = sent.map_err(|cause| format!("{} does not answer: {cause}", self.url))?;
        match response.status().as_u16() {
            200 => Ok(response),
            401 => Err(format!("{} needs its key: set DELTAFIN_API_KEY to it", self.url).into()),
            status => Err(self.refusal(&json(&mut response), status).into()),
        }
    }

    fn refusal(&self, body: &Value, status: u16) -> String {
        body["error"]["message"].as_str().map_or_else(|| format!("{} answered {status}", self.url), String::from)
    }
}
