//! `deltafin batch`: a file of requests, answered as they finish.

mod input;
mod results;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use deltafin_server::{Batch, BatchAnswer};

use crate::meter::Meter;
use crate::model::ModelArgs;
use crate::requests::RequestArgs;
use crate::{Result, console, signals};
use input::{BadLine, Input, Line};
use results::{LineError, Response, ResultLine, Results};

/// How soon a signal is noticed.
const POLL: Duration = Duration::from_millis(50);
/// After this many faults in a row, the drives are taken to be out for good.
const MOST_FAULTS: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// One request a line: {"custom_id", "method", "url", "body"}
    #[arg(value_name = "IN.jsonl")]
    input: PathBuf,
    /// Results are appended here. The lines that it already answers are skipped
    #[arg(long, short, value_name = "OUT.jsonl")]
    output: PathBuf,
    #[command(flatten)]
    requests: RequestArgs,
    #[command(flatten)]
    model: ModelArgs,
}

/// A line that the model has had.
struct Answered {
    number: usize,
    id: String,
    custom_id: Option<String>,
    answer: BatchAnswer,
}

struct Run {
    input: Input,
    results: Results,
    meter: Meter,
    sender: Sender<Answered>,
    answers: Receiver<Answered>,
    open: usize,
    answered: usize,
    failed: usize,
    faults_in_a_row: usize,
    /// Lines that meet one get no result, so that the next run tries them again.
    last_fault: Option<String>,
}

pub fn batch(args: &Args) -> Result<ExitCode> {
    // Both files first: a mistyped path should not cost a model's loading time.
    let mut input = Input::open(&args.input)?;
    if args.output.canonicalize().is_ok_and(|output| args.input.canonicalize().is_ok_and(|input| input == output)) {
        return Err("--output is the input file; choose another".into());
    }
    let results = Results::open(&args.output)?;
    let mut total = 0;
    let mut earlier = 0;
    while let Some(line) = input.next_line()? {
        total += 1;
        earlier += usize::from(results.has(&line.id));
    }
    if earlier == total {
        console::note(&format!("nothing to do: all {total} lines have their results\n"));
        return Ok(ExitCode::SUCCESS);
    }

    let engine = args.requests.open(&args.model)?;
    let parallel = engine.parallel();
    let interrupted = signals::stop_flag()?;
    let model = Batch::start_with(engine, args.requests.settings(), args.requests.decoding())?;
    let (sender, answers) = channel();
    let mut run = Run {
        input: Input::open(&args.input)?,
        results,
        meter: Meter::of_lines("answering", earlier, total),
        sender,
        answers,
        open: 0,
        answered: 0,
        failed: 0,
        faults_in_a_row: 0,
        last_fault: None,
    };
    let ran = run.answer_all(&model, parallel, &interrupted);
    model.stop();
    ran?;
    while let Ok(late) = run.answers.try_recv() {
        run.record(late)?;
    }

    let Run { answered, failed, last_fault, meter, .. } = run;
    drop(meter);
    let left = total.saturating_sub(earlier + answered + failed);
    console::note(&format!("{answered} answered, {failed} failed, {earlier} done earlier, {left} left\n"));
    match last_fault {
        _ if interrupted.load(Relaxed) => Ok(signals::INTERRUPTED.into()),
        Some(fault) => Err(format!("{fault}. The same command goes on with the {left} lines that are left").into()),
        None => Ok(ExitCode::SUCCESS),
    }
}

impl Run {
    fn answer_all(&mut self, model: &Batch, parallel: usize, interrupted: &AtomicBool) -> Result<()> {
        let mut has_more = true;
        while (has_more || self.open > 0) && !interrupted.load(Relaxed) {
            has_more &= self.faults_in_a_row < MOST_FAULTS;
            // In waves, since prompts that start together read their experts once.
            if has_more && self.open <= parallel * 3 / 4 {
                has_more = model.together(|| self.submit(model, parallel))?;
            } else if let Ok(answered) = self.answers.recv_timeout(POLL) {
                self.record(answered)?;
            }
            self.meter.advance(0);
        }
        Ok(())
    }

    /// Until `parallel` are open. False at the input's end.
    fn submit(&mut self, model: &Batch, parallel: usize) -> Result<bool> {
        while self.open < parallel {
            let Some(Line { number, id, custom_id, request }) = self.input.next_line()? else { return Ok(false) };
            match request {
                _ if self.results.has(&id) => {}
                Ok(request) => {
                    let sender = self.sender.clone();
                    let answered = move |answer| _ = sender.send(Answered { number, id, custom_id, answer });
                    model.submit(&request.url, request.body.get().as_bytes(), answered);
                    self.open += 1;
                }
                Err(BadLine { code, message }) => {
                    self.fail(&message);
                    let error = Some(LineError { code, message, line: number });
                    self.write(&ResultLine { id, custom_id, response: None, error })?;
                }
            }
        }
        Ok(true)
    }

    fn record(&mut self, Answered { number, id, custom_id, answer }: Answered) -> Result<()> {
        self.open -= 1;
        let problem = answer.body["error"]["message"].as_str().map(|message| format!("line {number}: {message}"));
        if answer.is_passing_fault {
            self.faults_in_a_row += 1;
            self.last_fault = problem;
            return Ok(());
        }
        self.faults_in_a_row = 0;
        match problem {
            Some(problem) => self.fail(&problem),
            None => self.answered += 1,
        }
        let request_id = answer.body["id"].as_str().unwrap_or(&id).into();
        let response = Some(Response { status_code: answer.status, request_id, body: answer.body });
        self.write(&ResultLine { id, custom_id, response, error: None })
    }

    fn fail(&mut self, problem: &str) {
        self.failed += 1;
        self.meter.note(&problem.replace(char::is_control, " "));
    }

    fn write(&mut self, result: &ResultLine) -> Result<()> {
        self.results.append(result)?;
        self.meter.advance(1);
        Ok(())
    }
}
