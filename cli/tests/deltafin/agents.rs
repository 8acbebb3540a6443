//! Real agents read a file through a tool and take a second turn, with a scripted model and their telemetry off.
//! `DELTAFIN_AGENTS` is the folder of their programs.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::model::from_environment;
use crate::support::scripted::{CUE, Scripted, answering, calling, thinking};
use crate::support::{TestServer, items, wait_until};

const MODEL: &str = "deltafin-kimi-k3";
const ANSWER: &str = "High tide is at 06:40.";

struct Session {
    server: TestServer,
    /// The agent's home, and the project that it works in.
    home: TempDir,
    _model: Scripted,
}

impl Session {
    /// The model makes this call, and answers only once it has been given the file that the call reads.
    fn new(tool: &str, key: &str, value: &str) -> Self {
        let call = thinking("Read the file.") + &calling(tool, &[[key, "string", value]]);
        let answer = thinking("I have it.") + &answering(ANSWER);
        let model = Scripted::k3_with("mini/k3-mini", "think", [&call, &answer]);
        let server = model.serve(&["--served-model-name", MODEL, "--api-key=KEY", "--max-tokens=200"]);
        let session = Self { server, home: TempDir::new().unwrap(), _model: model };
        session.write("project/tides.txt", &format!("06:40 {CUE}\n"));
        session
    }

    fn url(&self) -> String {
        format!("http://{}", self.server.address)
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.home.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn turn(&self, program: &str, args: &[&str], environment: &[(&str, &str)]) {
        let output = Command::new("timeout")
            .args(["240", &format!("{}/{program}", from_environment("DELTAFIN_AGENTS"))])
            .args(args)
            .current_dir(self.home.path().join("project"))
            .env_clear()
            .envs([("PATH", from_environment("PATH").as_str()), ("NO_PROXY", "*"), ("DO_NOT_TRACK", "1")])
            .env("HOME", self.home.path())
            .envs(environment.iter().copied())
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success() && stdout.contains(ANSWER), "{stdout}\n{stderr}\n{:#?}", self.server.log(0));
    }

    /// A call, an answer and another answer, each of which read only what was new.
    fn check(&self, route: &str) {
        let requests = || self.server.sending("x-api-key", "KEY").get("/status").json("Status")["requests"].take();
        wait_until("all are logged", || items(&requests()).len() >= 3);
        let records = Vec::from_iter(items(&requests()).iter().rev().cloned());
        assert_eq!(Vec::from_iter(records.iter().map(|record| &record["finish"])), ["tool_calls", "stop", "stop"]);
        let count = |record: &Value, name| record[name].as_u64().unwrap();
        for [earlier, record] in records.array_windows() {
            assert_eq!(record["route"], route);
            assert!(
                count(record, "cached_tokens") + 1
                    >= count(earlier, "prompt_tokens") + count(earlier, "completion_tokens")
            );
        }
    }
}

#[test]
#[ignore = "needs DELTAFIN_AGENTS"]
fn codex() {
    let session = Session::new("exec_command", "cmd", "cat tides.txt");
    let config = format!(
        r#"
        model = "{MODEL}"
        model_provider = "deltafin"
        model_context_window = 65536
        sandbox_mode = "danger-full-access"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        otel.metrics_exporter = "none"
        features = {{ view_image = false, plugins = false, apps = false }}
        model_providers.deltafin = {{ name = "Deltafin", base_url = "{}/v1", wire_api = "responses", env_key = "KEY" }}
        "#,
        session.url()
    );
    session.write(".codex/config.toml", &config);
    session.turn("codex", &["exec", "--skip-git-repo-check", "When is high tide?"], &[("KEY", "KEY")]);
    session.turn("codex", &["exec", "--skip-git-repo-check", "resume", "--last", "Again?"], &[("KEY", "KEY")]);
    session.check("/v1/responses");
}

#[test]
#[ignore = "needs DELTAFIN_AGENTS"]
fn opencode() {
    let offline = ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE"];
    let offline = offline.map(|name| format!("OPENCODE_DISABLE_{name}"));
    let environment = offline.each_ref().map(|name| (name.as_str(), "true"));
    for (package, route) in
        [("openai-compatible", "/v1/chat/completions"), ("openai", "/v1/responses"), ("anthropic", "/v1/messages")]
    {
        let session = Session::new("read", "filePath", "tides.txt");
        let provider = json!({
            "npm": format!("@ai-sdk/{package}"),
            "options": {"baseURL": session.url() + "/v1", "apiKey": "KEY", "timeout": false},
            "models": {MODEL: {"limit": {"context": 65536, "output": 16384}}},
        });
        let config = json!({
            "model": format!("deltafin/{MODEL}"), "share": "disabled", "agent": {"title": {"disable": true}},
            "provider": {"deltafin": provider},
        });
        session.write("project/opencode.json", &config.to_string());
        session.turn("opencode", &["run", "When is high tide?"], &environment);
        session.turn("opencode", &["run", "--continue", "Again?"], &environment);
        session.check(route);
    }
}

#[test]
#[ignore = "needs DELTAFIN_AGENTS"]
fn kimi_code() {
    let environment = [("KIMI_DISABLE_TELEMETRY", "1"), ("KIMI_CODE_NO_AUTO_UPDATE", "1")];
    for (kind, prefix, route) in [
        ("kimi", "/v1", "/v1/chat/completions"),
        ("openai_responses", "/v1", "/v1/responses"),
        ("anthropic", "", "/v1/messages"),
    ] {
        let session = Session::new("Read", "path", "tides.txt");
        let config = format!(
            r#"
            default_model = "deltafin"
            telemetry = false
            loop_control.reserved_context_size = 8192
            providers.deltafin = {{ type = "{kind}", base_url = "{}{prefix}", api_key = "KEY" }}
            [models.deltafin]
            provider = "deltafin"
            model = "{MODEL}"
            max_context_size = 65536
            capabilities = ["thinking", "tool_use"]
            support_efforts = ["low", "high", "max"]
            default_effort = "high"
            "#,
            session.url()
        );
        session.write(".kimi-code/config.toml", &config);
        session.turn("kimi", &["--prompt", "When is high tide?"], &environment);
        session.turn("kimi", &["--continue", "--prompt", "Again?"], &environment);
        session.check(route);
    }
}
