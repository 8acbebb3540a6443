//! Finding a Metal or Vulkan device, and making sure of it.

use std::fmt::Display;
use std::ops::ControlFlow;
use std::sync::Arc;

use deltafin_kernels::portable::{Adapter, Api, Portable};
use deltafin_kernels::{Cpu, Device, DeviceError, Subnormals};
use deltafin_kv::Keep;
use deltafin_storage::Store;
use deltafin_verifier::Blueprint;

use crate::card::usable;
use crate::error::catch_panic;
use crate::{CardSpeeds, Demands, DeviceChoice, EngineError, Extras, Options, Result, budget};

/// A smaller model's pass is over before a GPU has been handed its kernels.
const LEAST_WEIGHTS: u64 = 1 << 30;
/// How many times the processor's speed a GPU must multiply at, for `auto` to take it.
const LEAST_GAIN: f64 = 1.5;
/// The tokens of the trial's passes: a prompt, a block and a single one.
const TRIAL_ROWS: [u32; 3] = [19, 3, 1];

/// A Metal or Vulkan device, and how much of its memory may be used.
#[derive(Clone)]
#[non_exhaustive]
pub struct PortableCard {
    pub adapter: Adapter,
    pub budget: u64,
    pub(crate) is_named: bool,
}

pub(crate) fn unusable(api: Api, cause: impl Display) -> EngineError {
    EngineError::Setup(format!("--device {} can't be used: {cause}", api.name()))
}

impl PortableCard {
    /// The one that was named. For `auto`, the first real one, unless the options rule it out or the model is too small.
    pub fn find(options: &Options, extras: &Extras, demands: Option<&Demands>) -> Result<Option<Self>> {
        let keeps = extras.subnormals == Some(Subnormals::Keep);
        let adapter = match extras.portable {
            Some((api, _)) if keeps => return Err(unusable(api, "it flushes subnormals, and --subnormals is keep")),
            Some((api, number)) => {
                let all = Adapter::all(api).map_err(|cause| unusable(api, cause))?;
                let names =
                    Vec::from_iter(all.iter().enumerate().map(|(number, one)| format!("{number} is {}", one.name)));
                let missing = || unusable(api, format!("there is no device {number}: {}", names.join(", ")));
                Some(all.into_iter().nth(number).ok_or_else(missing)?)
            }
            None => {
                let is_small = demands.is_some_and(|of| of.footprint.trunk() + of.footprint.experts() < LEAST_WEIGHTS);
                let wants_gpu =
                    options.device == DeviceChoice::Auto && options.isa.is_none() && options.gpu_memory != Some(0);
                if keeps || is_small || !wants_gpu {
                    return Ok(None);
                }
                Adapter::all(Api::OWN).unwrap_or_default().into_iter().find(|adapter| !adapter.is_software)
            }
        };
        let Some(adapter) = adapter else { return Ok(None) };
        let free = if adapter.is_unified { adapter.free.min(budget(options.memory)?) } else { adapter.free };
        Ok(Some(Self { budget: usable(free, 1, options), adapter, is_named: extras.portable.is_some() }))
    }

    /// An error if it was asked for by name, and else a notice.
    pub fn do_without(&self, cause: impl Display) -> Result<()> {
        if self.is_named {
            return Err(unusable(Api::OWN, cause));
        }
        tracing::warn!("going without a GPU: {cause}");
        Ok(())
    }

    /// Fails unless each kernel, and then the built-in model as a whole, gives the processor's bits.
    pub fn open(&self, options: &Options) -> Result<Arc<Portable>> {
        // Whatever stops the check is a reason to do without the device.
        catch_panic(|| self.open_and_try(options)).flatten().map_err(|error| match error {
            EngineError::Device(_) => error,
            other => DeviceError::new(other.to_string()).into(),
        })
    }

    fn open_and_try(&self, options: &Options) -> Result<Arc<Portable>> {
        let device = Arc::new(Portable::open(&self.adapter, self.budget, options.isa, options.threads)?);
        // Not under the model root, as `doctor` writes nothing there.
        let no_folder =
            |cause| EngineError::Setup(format!("can't make a temporary folder to check the GPU in: {cause}"));
        let folder = tempfile::tempdir().map_err(no_folder)?;
        let store = Store::alone(&deltafin_mini::unpack(folder.path())?.k3)?;
        let cpu = Cpu::with_subnormals(options.isa, Some(1), Subnormals::Flush)?;
        if trial(&store, device.clone())? != trial(&store, Arc::new(cpu))? {
            let cause = format!("{} does not give the processor's logits for the built-in model", self.adapter.name);
            return Err(DeviceError::new(cause).into());
        }
        Ok(device)
    }

    /// Its arithmetic is that of a prompt's product, not a peak. Unless it was named, it fails if the processor is as good.
    pub fn measure(&self, device: &Portable) -> Result<CardSpeeds> {
        let speeds = device.measure()?;
        if !self.is_named && speeds.product < LEAST_GAIN * speeds.processor_product {
            let (name, ratio) = (&self.adapter.name, speeds.product / speeds.processor_product);
            let cause = format!("{name} multiplies at only {ratio:.1} times the processor's speed");
            return Err(DeviceError::new(cause).into());
        }
        Ok(CardSpeeds { memory: speeds.memory, arithmetic: speeds.product, upload: speeds.upload })
    }
}

/// The bits of the logits. The experts come straight from the slabs that they are read into.
fn trial(store: &Store, device: Arc<dyn Device>) -> Result<Vec<u32>> {
    let mut model = Blueprint::open(store, false)?.load_whole(device, true)?;
    model.experts.usage.is_recorded = false;
    let (mut sequence, mut bits) = (model.new_sequence()?, Vec::new());
    for rows in TRIAL_ROWS {
        let tokens = Vec::from_iter((0..rows).map(|row| 40 + 7 * row + rows));
        let output = model.pass(&mut sequence, &tokens, Keep::All, &mut |_| ControlFlow::Continue(()))?;
        bits.extend(model.logits(&output, tokens.len() - 1..tokens.len())?.into_iter().map(f32::to_bits));
        model.commit(&mut sequence, output, tokens.len())?;
    }
    Ok(bits)
}
