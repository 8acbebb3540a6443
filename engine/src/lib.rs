//! From token ids to text deltas: the loop that takes all requests through the layers, and the queue in front of it.

mod budget;
mod card;
mod drafter_set;
mod drafting;
mod engine;
mod error;
mod events;
mod forecast;
mod generation;
mod gpus;
mod images;
mod landmarks;
mod library;
mod loans;
mod memo;
mod options;
mod output;
mod plan;
mod policy;
mod portable;
mod queue;
mod recent;
mod request;
mod runner;
mod scheduler;
mod scores;
mod seeds;
mod source;
mod stats;
mod survey;
#[cfg(test)]
mod tests;

pub use budget::budget;
pub use card::{Card, DeviceChoice};
pub use deltafin_kernels::{Isa, Sampling, Subnormals};
pub use engine::Engine;
pub use error::EngineError;
pub use events::{Event, Finish, Listener, Notice, Outcome, Pass, Progress, Scored, Token};
pub use forecast::{CardSpeeds, Forecast, Speeds};
pub use library::{Known, known_models, matching};
pub use options::{DrafterChoice, Extras, Options, Spine};
pub use plan::{CardPlan, Plan};
pub use portable::PortableCard;
pub use queue::{Client, Load, Queue, QueueFull, QueueSettings, Submitted};
pub use request::{Admitted, Bias, Refusal, Request, Served};
pub use seeds::SeedClaim;
pub use source::{Source, earlier_drafter, earlier_install, install_folder, model_root};
pub use stats::{DrafterStats, DriveStats, Phase, Stats};
pub use survey::{Demands, Survey};

type Result<T> = std::result::Result<T, EngineError>;
