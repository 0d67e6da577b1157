fn main() -> std::process::ExitCode {
    damper::run()
}
