//! The ends of the `--help` pages.

macro_rules! examples {
    ($($name:ident: [$($command:literal),+ $(,)?] $($note:literal)?),+ $(,)?) => {
        $(pub const $name: &str = concat!("Examples:", $("\n  ", $command,)+ $("\n\n", $note)?);)+
    };
}

examples! {
    ALL: ["deltafin serve", "deltafin chat", "deltafin list", "deltafin plan", "deltafin setup --full"]
        "Without --model, and until Kimi K3 is installed, the model is the built-in k3-mini: a tiny stand-in, not Kimi K3.",
    RUN: [
        "deltafin run --chat --prompt 'Who are you?'",
        "deltafin run --image shot.png --prompt 'What went wrong here?'",
        "deltafin run --max-new 64 --stats < main.py",
    ],
    CHAT: ["deltafin chat", "deltafin chat --resume", "deltafin chat --model granite --system 'Answer briefly.'"],
    STATUS: ["deltafin status", "deltafin status --port 8080 --json"],
    LIST: ["deltafin list"],
    REMOVE: ["deltafin remove granite"],
    MIRROR: ["deltafin mirror --listen 0.0.0.0:8081"] "On the other machines, set HF_ENDPOINT to http://THIS-MACHINE:8081.",
    SERVE: ["deltafin serve --port 8080 --reasoning-effort low", "DELTAFIN_API_KEY=KEY deltafin serve --host 0.0.0.0"],
    BATCH: ["deltafin batch requests.jsonl --output results.jsonl"]
        r#"A line: {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [...]}}"#,
    TOKENIZE: ["echo '{\"prompt\": \"Hello\"}' | deltafin tokenize"],
    PLAN: ["deltafin plan", "deltafin plan --memory 128G --drive-speed 7 --drive-speed 7 --gpu-memory 24G"],
    SETUP: [
        "deltafin setup --full --dry-run",
        "deltafin setup --full --drive /mnt/ssd2",
        "deltafin setup --model ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
    SETUP_QWEN: ["deltafin setup-qwen"],
    WARM: ["deltafin warm-expert-cache"],
    PLACE: ["deltafin place --drive /mnt/ssd2 --dry-run"],
    DOCTOR: ["deltafin doctor", "deltafin doctor --deep"],
    BENCHMARK: ["deltafin benchmark", "deltafin benchmark --arm='--threads 4' --arm='--threads 8'"],
    UPGRADE: ["cd deltafin && deltafin upgrade"],
    COMPLETIONS: [
        "deltafin completions bash > ~/.local/share/bash-completion/completions/deltafin",
        "deltafin completions fish > ~/.config/fish/completions/deltafin.fish",
    ],
}
