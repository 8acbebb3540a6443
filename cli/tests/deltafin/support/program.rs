use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::wait_until;

/// One invocation of a binary, with an empty model root of its own.
pub struct Deltafin {
    command: Command,
    /// Its model root first.
    folders: Vec<TempDir>,
}

/// A child that is killed if the test ends first.
pub struct Running {
    pub child: Child,
    _folders: Vec<TempDir>,
}

impl Deltafin {
    /// `args` start with the subcommand.
    pub fn new(args: &[&str]) -> Self {
        Self::binary(env!("CARGO_BIN_EXE_deltafin"), args)
    }

    pub fn run(args: &[&str]) -> Self {
        Self::new(&[&["run"], args].concat())
    }

    pub fn binary(path: &str, args: &[&str]) -> Self {
        let root = TempDir::new().unwrap();
        let mut command = Command::new(path);
        command
            .args(args)
            .env("DELTAFIN_ROOT", root.path())
            .env("HF_HOME", root.path())
            .env("DELTAFIN_CONFIG", "/dev/null")
            .env_remove("HF_HUB_CACHE")
            .env_remove("HUGGINGFACE_HUB_CACHE")
            .env_remove("HF_TOKEN")
            .env_remove("HF_TOKEN_PATH")
            .env_remove("DELTAFIN_API_KEY");
        // No test may reach a real hub.
        command.env("HF_ENDPOINT", "no hub").env("NO_PROXY", "*");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command, folders: vec![root] }
    }

    /// A model root that outlives it, in place of its own.
    pub fn root(mut self, root: &Path) -> Self {
        self.command.arg("--model-root").arg(root);
        self
    }

    /// The folder lasts as long as it does.
    pub fn keeping(mut self, folder: TempDir) -> Self {
        self.folders.push(folder);
        self
    }

    /// For one whose output nobody reads.
    pub fn quiet(mut self) -> Self {
        self.command.stdout(Stdio::null()).stderr(Stdio::null());
        self
    }

    pub fn within(mut self, folder: &Path) -> Self {
        self.command.current_dir(folder);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Left to itself, glibc keeps a varying few megabytes of freed buffers.
    pub fn with_steady_allocator(self) -> Self {
        self.env("MALLOC_MMAP_THRESHOLD_", "32768")
    }

    /// One whose writes fail past this many blocks of a file, as on a full disk.
    pub fn cramped(blocks: usize, args: &[&str]) -> Self {
        Self::limited(&format!("-f {blocks}"), args)
    }

    /// One that runs under these arguments of `ulimit`.
    pub fn limited(limit: &str, args: &[&str]) -> Self {
        let script = format!("trap '' XFSZ; ulimit {limit}; exec \"$0\" \"$@\"");
        Self::binary("sh", &[&["-c", &script, env!("CARGO_BIN_EXE_deltafin")], args].concat())
    }

    pub fn stdin(mut self, text: &str) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        file.rewind().unwrap();
        self.command.stdin(file);
        self
    }

    /// Its stdout and stderr are pipes.
    pub fn spawn(mut self) -> Running {
        Running { child: self.command.spawn().unwrap(), _folders: self.folders }
    }

    /// Requires success, and gives stdout and stderr.
    pub fn succeeds(self) -> (String, String) {
        let (status, stdout, stderr) = self.finish();
        assert!(status.success(), "{status}: {stderr}");
        (stdout, stderr)
    }

    /// Requires success, and parses stdout.
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().0).unwrap()
    }

    /// Requires a clean failure with one message and an empty stdout, and gives that message.
    pub fn fails(self) -> String {
        let (status, stdout, stderr) = self.finish();
        assert!(matches!(status.code(), Some(1 | 2)) && !stderr.contains("panicked"), "{status}: {stderr}");
        assert_eq!(stdout, "");
        let messages: Vec<_> = stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert_eq!(messages.len(), 1, "{stderr}");
        stderr[stderr.find(messages[0]).unwrap()..].into()
    }

    pub fn finish(mut self) -> (ExitStatus, String, String) {
        let Output { status, stdout, stderr } = self.command.output().unwrap();
        (status, String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
    }
}

impl Running {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// In bytes.
    #[cfg(target_os = "linux")]
    pub fn peak_memory(&self) -> u64 {
        self.memory("VmHWM:")
    }

    #[cfg(target_os = "linux")]
    pub fn memory(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        1024 * line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        wait_until("the process exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
