//! Every instruction set that this processor runs, on one thread and on several, against the plain definition.

mod attention;
mod definition;
mod kda;
mod products;
mod rows;
mod sparse;
mod support;

use deltafin_kernels::{Cpu, Subnormals, check_operations};

#[test]
fn the_check_of_operations_passes_a_device_in_its_own_mode_only() {
    for mode in [Subnormals::Keep, Subnormals::Flush] {
        assert_eq!(check_operations(&Cpu::with_subnormals(None, Some(2), mode).unwrap(), mode).unwrap(), None);
    }
    let flushing = Cpu::with_subnormals(None, Some(1), Subnormals::Flush).unwrap();
    assert!(check_operations(&flushing, Subnormals::Keep).unwrap().unwrap().starts_with("products"));
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_kernels_for_an_old_card_and_a_new_one() {
    for capability in [75, 90] {
        assert!(deltafin_kernels::cuda::compile(capability).unwrap().starts_with(b"\x7fELF"));
    }
    // A card that is newer than NVRTC gets PTX, in which the driver may fuse only what names no rounding.
    let ptx = String::from_utf8(deltafin_kernels::cuda::compile(990).unwrap()).unwrap();
    assert!(ptx.contains("fma.rn.f32") && ptx.ends_with('\0'));
    assert!(!["\tmul.f32", "\tadd.f32", "\tsub.f32"].iter().any(|loose| ptx.contains(loose)));
}
