//! The web app's files. They hold no data, so they need no token.

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The content type, and the text.
pub fn find(path: &str) -> Option<(&'static str, &'static str)> {
    Some(match path {
        "/" => ("text/html; charset=utf-8", include_str!("page/index.html")),
        "/console.css" => ("text/css; charset=utf-8", include_str!("page/console.css")),
        "/icon.svg" => ("image/svg+xml", include_str!("page/icon.svg")),
        "/api.js" => (SCRIPT, include_str!("page/api.js")),
        "/body.js" => (SCRIPT, include_str!("page/body.js")),
        "/charts.js" => (SCRIPT, include_str!("page/charts.js")),
        "/dialogs.js" => (SCRIPT, include_str!("page/dialogs.js")),
        "/dom.js" => (SCRIPT, include_str!("page/dom.js")),
        "/format.js" => (SCRIPT, include_str!("page/format.js")),
        "/main.js" => (SCRIPT, include_str!("page/main.js")),
        "/message.js" => (SCRIPT, include_str!("page/message.js")),
        "/overview.js" => (SCRIPT, include_str!("page/overview.js")),
        "/queue.js" => (SCRIPT, include_str!("page/queue.js")),
        "/receipts.js" => (SCRIPT, include_str!("page/receipts.js")),
        "/route.js" => (SCRIPT, include_str!("page/route.js")),
        "/tasks.js" => (SCRIPT, include_str!("page/tasks.js")),
        _ => return None,
    })
}
