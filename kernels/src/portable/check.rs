//! The self-check: first the elementary operations, and then every pipeline, since a driver optimises each alone.

use fastrand::Rng;

use super::kernels::Kernel;
use super::{Portable, Result, span};
use crate::card::{Card, lock};
use crate::{Device, DeviceError, Subnormals, check_operations, math};

/// In the order of `primitives.wgsl`.
const PRIMITIVES: [&str; 8] =
    ["fma(a, b, c)", "a * b + c", "(a + b) - b", "exp(a)", "tanh(a)", "sigmoid(a)", "a / b", "sqrt(a)"];
const RANDOM_INPUTS: usize = 8192;

fn primitives([a, b, c]: [f32; 3]) -> [f32; 8] {
    [a.mul_add(b, c), a * b + c, (a + b) - b, math::exp(a), math::tanh(a), math::sigmoid(a), a / b, a.sqrt()]
}

fn inputs(random: &mut Rng) -> Vec<[f32; 3]> {
    let edges =
        [0.0, 1e-40, 1.5 * f32::MIN_POSITIVE, 1e-20, 0.25, 1.0, 3.0, 88.5, 1e30, f32::MAX, f32::INFINITY, f32::NAN];
    let edges = Vec::from_iter(edges.into_iter().flat_map(|edge| [edge, -edge]));
    let mut all = Vec::new();
    for &a in &edges {
        for &b in &edges {
            all.extend(edges.iter().step_by(3).map(|&c| [a, b, c]));
        }
    }
    all.extend((0..RANDOM_INPUTS).map(|_| [0; 3].map(|_| 24.0 * random.f32() - 12.0)));
    all.extend((0..RANDOM_INPUTS).map(|_| [0; 3].map(|_| f32::from_bits(random.u32(..)))));
    all
}

impl Portable {
    pub(super) fn check(&self) -> Result<()> {
        self.check_primitives()?;
        if let Some(difference) = check_operations(self, Subnormals::Flush)? {
            return Err(self.differs(&difference));
        }
        assert!(Kernel::all().all(|kernel| lock(&self.queue).has_run(kernel)));
        Ok(())
    }

    fn check_primitives(&self) -> Result<()> {
        let inputs = inputs(&mut Rng::with_seed(1));
        let (x, out) = (self.upload(inputs.as_flattened(), 3)?, self.blank(inputs.len(), PRIMITIVES.len())?);
        self.for_each(Kernel::Primitives, inputs.len(), &[&span(&out), &span(&x)], &[])?;
        let expected = Subnormals::Flush.apply(|| Vec::from_iter(inputs.iter().copied().map(primitives)));
        let found = self.download(&out)?;
        let is_right = |at: &usize| {
            let (theirs, ours) = (found[*at], expected.as_flattened()[*at]);
            // A subnormal result shows that the device does not flush.
            Subnormals::Flush.are_alike(theirs, ours) && !theirs.is_subnormal()
        };
        let Some(at) = (0..found.len()).find(|at| !is_right(at)) else { return Ok(()) };
        let ([a, b, c], name) = (inputs[at / PRIMITIVES.len()], PRIMITIVES[at % PRIMITIVES.len()]);
        let (theirs, ours) = (found[at], expected.as_flattened()[at]);
        Err(self.differs(&format!("{name} with a = {a:e}, b = {b:e}, c = {c:e}: {theirs:e}, not {ours:e}")))
    }

    fn differs(&self, how: &str) -> DeviceError {
        DeviceError(format!("{} does not give the processor's bits ({how}); a newer driver may", self.adapter.name))
    }
}
