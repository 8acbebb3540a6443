//! `deltafin doctor --report`: what a fault report needs, and nothing that names a person, a machine or a folder.

use std::fmt::Display;

use deltafin_engine::{Card, DeviceChoice, Extras, Isa, Options, PortableCard, budget};
use deltafin_kernels::portable::{Adapter, Api};
use deltafin_storage::Size;

use crate::Result;
use crate::console::line;
use crate::machine::{self, gigabytes};

fn entry(name: &str, value: impl Display) -> Result<()> {
    line(format_args!("{name:20}{value}"))
}

/// Only a device's own errors are shown. Others may hold a path.
fn verdict(checked: std::result::Result<String, deltafin_engine::EngineError>) -> String {
    match checked {
        Ok(speeds) => format!("passed; {speeds}"),
        Err(deltafin_engine::EngineError::Device(cause)) => format!("FAILED: {cause}"),
        Err(_) => "could not be run; `deltafin doctor` says why".into(),
    }
}

pub fn report(options: &Options) -> Result<()> {
    let threads = machine::threads(options.threads);
    entry("deltafin", env!("CARGO_PKG_VERSION"))?;
    let system = sysinfo::System::long_os_version().unwrap_or_else(|_| std::env::consts::OS.into());
    entry("system", format_args!("{system}, {}", std::env::consts::ARCH))?;
    let mut machine = sysinfo::System::new()?;
    machine.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    entry("processor", machine.cpus().first().map_or("unknown", sysinfo::Cpu::brand))?;
    let sets = Vec::from_iter(Isa::available().map(Isa::name)).join(", ");
    entry("threads", format_args!("{threads} ({sets}), {:.0} GFLOP/s", machine::arithmetic(threads) / 1e9))?;
    entry(
        "memory",
        format_args!("{} may be used, {}", Size(budget(options.memory)?), gigabytes(machine::memory(threads))),
    )?;

    let options = Options { device: DeviceChoice::Cuda(0), ..options.clone() };
    match Card::find(&options) {
        Ok(Some(card)) => {
            entry(
                "cuda:0",
                format_args!("{}, capability {}, {} free", card.gpu.name, card.gpu.capability, Size(card.gpu.free)),
            )?;
            let speeds = machine::card(&card, &options).map(machine::describe_card);
            entry("  speeds", speeds.unwrap_or_else(|_| "it can't be used; `deltafin doctor` says why".into()))?;
        }
        _ => entry("cuda", "none")?,
    }
    let (api, adapters) = (Api::OWN, Adapter::all(Api::OWN).unwrap_or_default());
    if adapters.is_empty() {
        entry(api.name(), "none")?;
    }
    for (number, adapter) in adapters.iter().enumerate() {
        entry(&format!("{}:{number}", api.name()), format_args!("{}, {} free", adapter.name, Size(adapter.free)))?;
        adapter.details().iter().try_for_each(|(name, value)| entry(&format!("  {name}"), value))?;
        if let Some(card) = PortableCard::find(&options, &Extras::default().on_portable(api, number), None)? {
            let speeds = card.open(&options).and_then(|device| card.measure(&device));
            entry("  self-check", verdict(speeds.map(machine::describe_card)))?;
        }
    }
    Ok(())
}
