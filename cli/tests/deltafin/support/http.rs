use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use deltafin_openapi::Schema;
use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request, Response};
use ureq::{Agent, AsSendBody, Body, BodyReader};

use super::{DEADLINE, items, text, wait_until, with};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const INFILL: &str = "/infill";

pub struct Http {
    pub address: SocketAddr,
    agent: Agent,
    headers: Vec<(String, String)>,
}

/// A response whose body is still to be read. Dropping it closes the socket.
pub struct Answer {
    pub status: u16,
    headers: HeaderMap,
    pub body: BufReader<BodyReader<'static>>,
}

/// A request that was sent and whose response is never read. Dropping it closes the socket.
pub struct Connection(#[expect(dead_code, reason = "held only to be dropped")] TcpStream);

impl Http {
    pub fn new(address: SocketAddr) -> Self {
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(DEADLINE));
        Self { address, agent: config.max_idle_connections(0).build().into(), headers: Vec::new() }
    }

    /// A client that also sends this header.
    pub fn sending(&self, name: &str, value: &str) -> Self {
        Self { headers: [self.headers.clone(), vec![(name.into(), value.into())]].concat(), ..Self::new(self.address) }
    }

    pub fn call(&self, method: &str, path: &str, body: impl AsSendBody) -> Result<Answer, ureq::Error> {
        let request = Request::builder().method(method).uri(self.url(path));
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        self.agent.run(request.body(body)?).map(Answer::from)
    }

    /// Sends bytes as they are, and gives all that comes back until the server closes the connection.
    pub fn raw(&self, request: &str) -> String {
        let (mut socket, mut reply) = (TcpStream::connect(self.address).unwrap(), Vec::new());
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.write_all(request.as_bytes()).ok();
        assert!(
            !socket.read_to_end(&mut reply).is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
            "still open"
        );
        String::from_utf8(reply).unwrap()
    }

    pub fn get(&self, path: &str) -> Answer {
        self.call("GET", path, ()).unwrap()
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        self.post_as(path, "application/json", body.to_string().as_bytes())
    }

    pub fn post_as(&self, path: &str, content_type: &str, body: &[u8]) -> Answer {
        self.sending("content-type", content_type).call("POST", path, body).unwrap()
    }

    pub fn post_unread(&self, path: &str, body: &Value) -> Connection {
        let (mut socket, body) = (TcpStream::connect(self.address).unwrap(), body.to_string());
        let head = format!("POST {path} HTTP/1.1\r\nhost: {}\r\ncontent-length: {}\r\n\r\n", self.address, body.len());
        socket.write_all((head + &body).as_bytes()).unwrap();
        Connection(socket)
    }

    /// A whole reply, held to the contract.
    pub fn whole(&self, path: &str, body: &Value) -> Value {
        self.post(path, body).json(match path {
            CHAT => "ChatCompletion",
            RESPONSES => "Response",
            MESSAGES => "MessageReply",
            INFILL => "Infill",
            _ => "Completion",
        })
    }

    /// A complete stream's chunks, held to the contract.
    pub fn streamed(&self, path: &str, body: &Value) -> Vec<Value> {
        self.post(path, &with(body, json!({"stream": true}))).all_events(path)
    }

    /// Keeps the model busy until the connection is dropped.
    pub fn occupy(&self) -> Connection {
        let connection = self.post_unread(COMPLETIONS, &Self::endless());
        self.wait_for_load(true, 0);
        connection
    }

    /// A completions request that no test outlasts.
    pub fn endless() -> Value {
        let prompts = (0..1000).map(|index| format!("# {index}\n    @property\n    def name(self):\n"));
        json!({"prompt": Vec::from_iter(prompts), "max_tokens": 1000})
    }

    pub fn metric(&self, name: &str) -> f64 {
        super::metric(&self.get("/metrics").text(), name)
    }

    pub fn passes(&self, phase: &str) -> f64 {
        self.metric(&format!("passes_total{{phase=\"{phase}\"}}"))
    }

    /// Until a prompt has been through this many layers.
    pub fn wait_for_layer(&self, layer: u64) {
        let reached = |running: &Value| running["prompt"]["layer"].as_u64() >= Some(layer);
        wait_until("a prompt is under way", || {
            items(&self.get("/status").json("Status")["running"]).iter().any(reached)
        });
    }

    pub fn wait_for_load(&self, running: bool, waiting: usize) {
        wait_until(&format!("running is {running} and {waiting} wait"), || {
            let health = self.get("/health").json("Health");
            health["running"] == running && health["waiting"] == waiting
        });
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }
}

impl From<Response<Body>> for Answer {
    fn from(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        Self { status: head.status.as_u16(), headers: head.headers, body: BufReader::new(body.into_reader()) }
    }
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(mut self) -> String {
        let mut body = String::new();
        self.body.read_to_string(&mut body).unwrap();
        body
    }

    /// Requires a 200 whose body fits the named schema.
    pub fn json(self, schema: &str) -> Value {
        self.expect(200, schema)
    }

    /// Requires an OpenAI-shaped error, and gives its `error` member.
    pub fn error(self, status: u16) -> Value {
        self.expect(status, "Error")["error"].take()
    }

    /// The next event's data, or None at the stream's end.
    pub fn event(&mut self) -> Option<String> {
        let mut lines = (&mut self.body).lines().map(Result::unwrap);
        let line = lines.next()?;
        assert_eq!(lines.next().as_deref(), Some(""), "after {line}");
        Some(line.strip_prefix("data: ").unwrap_or_else(|| panic!("not a data line: {line}")).into())
    }

    /// The next event's data, whose type must be the event's name.
    pub fn named_event(&mut self) -> Option<Value> {
        let name = (&mut self.body).lines().next()?.unwrap();
        let data = self.chunk();
        assert_eq!(name.strip_prefix("event: "), data["type"].as_str());
        Some(data)
    }

    /// The rest of a stream from this path, held to the contract.
    pub fn all_events(mut self, path: &str) -> Vec<Value> {
        let schema = match path {
            CHAT => return self.chunks("ChatChunk"),
            COMPLETIONS => return self.chunks("CompletionChunk"),
            RESPONSES => "ResponseEvent",
            _ => "MessageEvent",
        };
        assert_eq!((self.status, self.header("content-type")), (200, Some("text/event-stream")));
        let events = Vec::from_iter(std::iter::from_fn(|| self.named_event()));
        assert_fits(schema, &events);
        events
    }

    pub fn chunk(&mut self) -> Value {
        serde_json::from_str(&self.event().unwrap()).unwrap()
    }

    pub fn chunk_after(mut self, skipped: usize) -> Value {
        (0..skipped).for_each(|_| drop(self.chunk()));
        self.chunk()
    }

    /// Reads the rest of a stream that must end with `[DONE]`.
    pub fn chunks(mut self, schema: &str) -> Vec<Value> {
        assert_eq!((self.status, self.header("content-type")), (200, Some("text/event-stream")));
        let mut events: Vec<_> = std::iter::from_fn(|| self.event()).collect();
        assert_eq!(events.pop().as_deref(), Some("[DONE]"));
        let chunks: Vec<_> = events.iter().map(|data| serde_json::from_str(data).unwrap()).collect();
        assert_fits(schema, &chunks);
        chunks
    }

    pub fn expect(self, status: u16, schema: &str) -> Value {
        let head = (self.status, self.header("content-type") == Some("application/json"));
        let body = self.text();
        assert_eq!(head, (status, true), "{body}");
        let value = serde_json::from_str(&body).unwrap();
        assert_fits(schema, [&value]);
        value
    }
}

pub fn assert_fits<'a>(name: &str, values: impl IntoIterator<Item = &'a Value>) {
    let schema = Schema::named(name).unwrap();
    for value in values {
        assert_eq!(schema.check(name, value), Ok(()), "{value}");
    }
}

/// The strings at `pointer` in the streamed choices of this index, joined.
pub fn joined(chunks: &[Value], index: usize, pointer: &str) -> String {
    let choices = chunks.iter().flat_map(|chunk| items(&chunk["choices"])).filter(|choice| choice["index"] == index);
    choices.filter_map(|choice| choice.pointer(pointer)).filter(|value| !value.is_null()).map(text).collect()
}
