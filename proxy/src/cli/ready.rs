//! `damper ready`: a probe for an image that has no shell and no curl.

use damper_host::terminal;
use hyper::StatusCode;

use crate::admin::client;

pub const EXAMPLES: &str = "\
Examples:
  damper ready
  damper ready --admin 127.0.0.1:9673";

pub async fn run(admin: &str) -> Result<(), String> {
    match client::get(admin, "/readyz").await? {
        (StatusCode::OK, body) if body.trim_ascii() == b"ready" => terminal::say("ready"),
        (StatusCode::SERVICE_UNAVAILABLE, cause) => {
            return Err(format!("damper is not ready: {}", String::from_utf8_lossy(cause.trim_ascii())));
        }
        _ => return Err(client::is_not_damper(admin)),
    }
    Ok(())
}
