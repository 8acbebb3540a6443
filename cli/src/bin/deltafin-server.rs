#[global_allocator]
static ALLOCATOR: deltafin_kernels::Allocator = deltafin_kernels::Allocator::new();

fn main() -> std::process::ExitCode {
    deltafin_cli::server_main()
}
