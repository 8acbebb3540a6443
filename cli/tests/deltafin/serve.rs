//! Starting and stopping the server, and what it says of itself.

use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{CHAT, Deltafin, TestServer, assert_fits, text};

const STAND_IN: &str = "tiny stand-in, not Kimi K3";

#[test]
fn the_stand_in_never_passes_for_k3() {
    let server = TestServer::start(&["--served-model-name", "team/kimi"]);
    assert_eq!(server.start_up.matches("stand-in").count(), 1, "{}", server.start_up);
    assert!(server.start_up.contains(STAND_IN));
    let model = server.get("/models").json("ModelList")["data"][0].take();
    assert_eq!((&model["id"], &model["stand_in"]), (&json!("team/kimi"), &json!(true)));
    assert!(text(&model["description"]).contains(STAND_IN));
    assert_eq!(server.get("/v1/models/team/kimi").json("Model"), model);
    for args in [&["--help"][..], &["run", "--help"], &["serve", "--help"]] {
        let help = Deltafin::new(args).succeeds().0;
        assert!(help.split_whitespace().collect::<Vec<_>>().join(" ").contains(STAND_IN), "{help}");
    }
}

#[test]
fn deltafin_server_is_deltafin_serve() {
    let server = TestServer::from(Deltafin::binary(env!("CARGO_BIN_EXE_deltafin-server"), &["--port", "0"]));
    let health = server.get("/health").json("Health");
    assert_eq!(
        health,
        json!({"status": "ok", "model": "k3-mini", "running": false, "running_requests": 0, "waiting": 0})
    );
    assert_eq!(server.get("/openapi.json").text(), deltafin_openapi::DOCUMENT);
}

#[test]
fn a_busy_port_fails_before_the_model_is_looked_for() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let message = Deltafin::new(&["serve", "--port", &port, "--model", "no-such-model"]).fails();
    assert!(message.contains(&format!("cannot listen on 127.0.0.1 port {port}")), "{message}");
}

#[test]
fn a_signal_ends_open_streams_with_an_error_and_exits_zero() {
    for signal in [Signal::INT, Signal::TERM] {
        let mut server = TestServer::start(&[]);
        let _busy = server.occupy();
        let mut stream = server.post(CHAT, &json!({"messages": [{"role": "user", "content": "Hi"}], "stream": true}));
        server.process.signal(signal);
        let last: Value = serde_json::from_str(&std::iter::from_fn(|| stream.event()).last().unwrap()).unwrap();
        assert_fits("Error", [&last]);
        assert_eq!(last["error"]["message"], "the server is shutting down");
        assert_eq!(server.process.exit_code(), Some(0));
        assert!(server.log(2).iter().all(|line| line.contains("shutting_down")), "{:?}", server.log(2));
    }
}
