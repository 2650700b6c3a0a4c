fn main() -> std::process::ExitCode {
    tensortier::main(std::env::args_os()).into()
}
