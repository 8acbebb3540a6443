use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::{Deltafin, Http, Running, wait_until};

/// A server process on a free port. It derefs to its client.
pub struct TestServer {
    pub process: Running,
    /// Its stderr before it began to listen.
    pub start_up: String,
    log: Arc<Mutex<Vec<String>>>,
    http: Http,
}

impl TestServer {
    pub fn start(args: &[&str]) -> Self {
        Self::from(Deltafin::new(&[&["serve", "--port", "0"], args].concat()))
    }

    pub fn at(root: &Path, args: &[&str]) -> Self {
        Self::from(Deltafin::new(&[&["serve", "--port", "0"], args].concat()).root(root))
    }

    /// Its stderr since it began to listen, once that has this many lines.
    pub fn log(&self, lines: usize) -> Vec<String> {
        wait_until("the log is written", || self.log.lock().unwrap().len() >= lines);
        self.log.lock().unwrap().clone()
    }

    /// The log's record of the reply with this id.
    pub fn record_of(&self, id: &Value) -> Value {
        let find = || self.log(0).into_iter().find(|line| line.contains(&format!("\"id\":{id}")));
        wait_until("the request is logged", || find().is_some());
        serde_json::from_str(&find().unwrap()).unwrap()
    }

    /// One that reuses nothing and guesses nothing.
    pub fn cold() -> Self {
        Self::start(&["--state-memory=0", "--state-disk=0", "--response-memo-entries=0", "--drafter=off"])
    }
}

impl From<Deltafin> for TestServer {
    fn from(program: Deltafin) -> Self {
        let mut process = program.spawn();
        let mut stderr = BufReader::new(process.child.stderr.take().unwrap());
        let mut start_up = String::new();
        let address = loop {
            let mut line = String::new();
            assert!(stderr.read_line(&mut line).unwrap() > 0, "the server did not start: {start_up}");
            match line.trim_end().strip_prefix("listening on http://") {
                Some(address) => break address.parse().unwrap(),
                None => start_up += &line,
            }
        };
        let log = Arc::new(Mutex::new(Vec::new()));
        let lines = log.clone();
        std::thread::spawn(move || {
            stderr.lines().map_while(Result::ok).for_each(|line| lines.lock().unwrap().push(line))
        });
        Self { process, start_up, log, http: Http::new(address) }
    }
}

impl Deref for TestServer {
    type Target = Http;

    fn deref(&self) -> &Http {
        &self.http
    }
}
