//! The hub as it really is: tokens expire, it limits resolving, it goes away, and it may be behind a proxy.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{scope, sleep, spawn};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::support::chats::gist;
use crate::support::files::experts_in;
use crate::support::hub::{Hub, Manners, TINY};
use crate::support::model::tiny;
use crate::support::{COMPLETIONS, TestServer, wait_until};

const STREAM: [&str; 4] = ["setup", "--stream", "--model", TINY];
const SERVE: [&str; 5] = ["serve", "--port=0", "--model", TINY, "--expert-cache=0"];

#[test]
fn an_expired_token_is_named_and_left_out() {
    let hub = Hub::start(Manners { refuses_token: Some("hf_expired"), ..Manners::default() });
    let root = TempDir::new().unwrap();
    let file = root.path().join("my token");
    fs::write(&file, "\u{feff}hf_expired\r\n").unwrap();
    let notices = hub.command(root.path(), &STREAM).env("HF_TOKEN_PATH", &file).succeeds().1;
    assert!(notices.matches(file.to_str().unwrap()).count() == 1 && !notices.contains("hf_expired"), "{notices}");
}

#[test]
fn a_shard_is_resolved_once_and_connections_are_kept() {
    let hub = Hub::start(Manners::default());
    let root = TempDir::new().unwrap();
    hub.command(root.path(), &STREAM).succeeds();
    *hub.manners() = Manners::default();
    hub.command(root.path(), &["warm-expert-cache", "--model", TINY, "--budget=1G"]).succeeds();
    assert_eq!(experts_in(&root.path().join("models").join(TINY)).len(), 144);
    let manners = hub.manners();
    let resolves = manners.requests.iter().filter(|head| !head.contains("signature")).count();
    assert!(resolves == 6 && manners.connections <= 16, "{resolves} resolves, {} connections", manners.connections);
}

#[test]
fn setup_outlasts_an_outage_and_never_cuts_a_healthy_transfer() {
    scope(|threads| {
        threads.spawn(|| {
            let hub = Hub::start(Manners { trickles: true, ..Manners::default() });
            hub.command(TempDir::new().unwrap().path(), &["setup", "--full", "--model", TINY]).succeeds();
            let requests = &hub.manners().requests;
            let resumes = |head: &&String| head.contains("signature") && !head.contains("bytes=0-");
            assert_eq!(requests.iter().find(resumes), None);
        });
        let hub = Hub::start(Manners::default());
        let root = TempDir::new().unwrap();
        let mut setup = hub.command(root.path(), &[&STREAM[..], &["--workers=1"]].concat()).spawn();
        wait_until("the trunk is being fetched", || root.path().join("models").join(TINY).join("tensors").exists());
        hub.manners().is_down = true;
        sleep(Duration::from_secs(25));
        assert!(setup.child.try_wait().unwrap().is_none());
        hub.manners().is_down = false;
        assert_eq!(setup.exit_code(), Some(0));
    });
}

#[test]
fn a_reply_outlasts_an_outage_in_which_the_server_can_still_be_stopped() {
    let hub = Hub::start(Manners::default());
    let root = TempDir::new().unwrap();
    hub.command(root.path(), &STREAM).succeeds();
    let mut server = TestServer::from(hub.command(root.path(), &SERVE));
    let request = |prompt: &str| json!({"prompt": prompt, "max_tokens": 1, "logprobs": 1});
    server.whole(COMPLETIONS, &request("a"));
    hub.manners().is_down = true;
    let reply = scope(|threads| {
        let reply = threads.spawn(|| server.whole(COMPLETIONS, &request("xy")));
        sleep(Duration::from_secs(20));
        hub.manners().is_down = false;
        reply.join().unwrap()
    });
    assert_eq!(gist(&reply), gist(&TestServer::start(&["--model", &tiny()]).whole(COMPLETIONS, &request("xy"))));

    hub.manners().is_down = true;
    let _waiting = server.post_unread(COMPLETIONS, &request("Sphinx of black quartz, judge my vow"));
    server.wait_for_load(true, 0);
    server.process.signal(Signal::TERM);
    assert_eq!(server.process.exit_code(), Some(0));
}

/// Relays to IPv4 addresses on loopback, and counts its connections.
fn socks_proxy() -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("socks5://{}", listener.local_addr().unwrap());
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    let relay = |mut from: TcpStream, mut to: TcpStream| {
        spawn(move || std::io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both)));
    };
    spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut bytes = [0; 10];
            client.read_exact(&mut bytes[..2]).unwrap();
            client.read_exact(&mut vec![0; bytes[1].into()]).unwrap();
            client.write_all(&[5, 0]).unwrap();
            client.read_exact(&mut bytes).unwrap();
            let hub = TcpStream::connect(("127.0.0.1", u16::from_be_bytes([bytes[8], bytes[9]]))).unwrap();
            counter.fetch_add(1, Relaxed);
            client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
            [&client, &hub].iter().for_each(|socket| socket.set_nodelay(true).unwrap());
            relay(client.try_clone().unwrap(), hub.try_clone().unwrap());
            relay(hub, client);
        }
    });
    (url, count)
}

#[test]
fn a_socks_proxy_carries_every_connection() {
    let hub = Hub::start(Manners::default());
    let (proxy, connections) = socks_proxy();
    hub.command(TempDir::new().unwrap().path(), &STREAM)
        .env("NO_PROXY", "elsewhere")
        .env("ALL_PROXY", proxy)
        .succeeds();
    assert!(hub.manners().connections > 0 && hub.manners().connections <= connections.load(Relaxed));
}
