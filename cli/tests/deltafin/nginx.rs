//! Two servers behind `deploy/nginx.conf`.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;

use serde_json::json;

use crate::support::chats::{continued, used, user};
use crate::support::{CHAT, COMPLETIONS, Deltafin, Http, Running, TestServer, items, joined, repo, wait_until, with};

/// Runs one of our files, with these replacements and on a free port of loopback in place of its own.
fn nginx(folder: &Path, name: &str, port: u16, changes: &[(&str, String)]) -> (Running, SocketAddr) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut site = fs::read_to_string(repo("deploy").join(name)).unwrap();
    for (old, new) in changes.iter().chain([&(&*format!("listen {port}"), format!("listen {address}"))]) {
        assert!(site.contains(old), "{old}");
        site = site.replace(old, new);
    }
    let scratch =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};")).concat();
    let whole = format!(
        "daemon off; master_process off; pid {name}.pid; events {{}} http {{ access_log off; {scratch}\n{site} }}"
    );
    fs::write(folder.join(name), whole).unwrap();
    let process = Deltafin::binary("nginx", &["-e", "stderr", "-p", folder.to_str().unwrap(), "-c", name]).spawn();
    wait_until("nginx listens", || TcpStream::connect(address).is_ok());
    (process, address)
}

#[test]
#[ignore = "needs nginx"]
fn nginx_streams_at_once_and_keeps_a_conversation_on_one_server() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [(); 2].map(|()| TestServer::start(&["--api-key=key", "--parallel=1"]));
    let addresses = [("192.0.2.11:8000", first.address.to_string()), ("192.0.2.12:8000", second.address.to_string())];
    let (_proxy, proxy) = nginx(folder.path(), "nginx.conf", 8080, &addresses);
    Http::new(proxy).get("/v1/models").error(401);
    let client =
        |name: &str| Http::new(proxy).sending("authorization", "Bearer key").sending("x-session-affinity", name);

    for name in (0..24).map(|number| format!("conversation {number}")) {
        let chat = with(&user(&format!("Hello from {name}!")), json!({"max_tokens": 8}));
        let reply = client(&name).whole(CHAT, &chat);
        let next = continued(&chat, &[reply["choices"][0]["message"].clone(), user("Thanks.")["messages"][0].take()]);
        assert!(used(&client(&name).whole(CHAT, &next), "cached_tokens") >= used(&reply, "prompt_tokens"));
    }
    for server in [&first, &second] {
        assert!(
            !items(&server.sending("authorization", "Bearer key").get("/status").json("Status")["requests"]).is_empty()
        );
    }

    // Its first chunk is all that a queued stream has, so a buffer would hold it until the endless one ended.
    let endless = client("one").post(COMPLETIONS, &with(&Http::endless(), json!({"stream": true})));
    let mut queued = client("one").post(CHAT, &with(&user("Hello!"), json!({"stream": true})));
    assert_eq!(queued.chunk()["choices"][0]["delta"]["role"], "assistant");
    client("one").wait_for_load(true, 1);
    drop(endless);
    assert!(joined(&queued.chunks("ChatChunk"), 0, "/delta/content").starts_with("Hello!"));

    drop(first);
    (0..8).for_each(|number| {
        _ = client(&number.to_string()).whole(COMPLETIONS, &json!({"prompt": "def", "max_tokens": 1}))
    });
}
