//! The effective settings as TOML that loads again.

use damper_broker::amqp::login::Login;

use super::effective::Config;
use super::names::{PATTERN, RULES, split};
use super::settings::{Draft, DraftLogin, PER_QUEUE, PROCESS, Setting};
use super::value::quoted;

impl Config {
    /// A password is replaced by a placeholder.
    pub fn to_toml(&self) -> String {
        let login = DraftLogin::hiding_password(self.login.as_ref(), self.password_file.is_some());
        let management =
            DraftLogin::hiding_password(self.management.login.as_ref(), self.management.password_file.is_some());
        let process = shown(PROCESS, &Draft { config: self.clone(), login, management });
        let (top, sections): (Vec<_>, Vec<_>) = process.into_iter().partition(|(key, _)| !key.contains('.'));

        let mut toml = String::new();
        let mut current_section = "";
        for (key, value) in [top, shown(PER_QUEUE, &self.rules.defaults), sections].concat() {
            let (section, name) = split(key);
            if section != current_section {
                toml += &format!("\n[{section}]\n");
                current_section = section;
            }
            toml += &format!("{name} = {value}\n");
        }
        for (pattern, rules) in &self.rules.queues {
            toml += &format!("\n[[{RULES}]]\n{PATTERN} = {}\n", quoted(pattern));
            toml.extend(shown(PER_QUEUE, rules).iter().map(|(key, value)| format!("{key} = {value}\n")));
        }
        toml
    }
}

impl DraftLogin {
    fn hiding_password(login: Option<&Login>, has_password_file: bool) -> Self {
        let user = login.map(|login| String::from_utf8_lossy(login.user()).into_owned());
        let password = (user.is_some() && !has_password_file).then(String::new);
        Self { user, password }
    }
}

fn shown<T>(settings: &[Setting<T>], source: &T) -> Vec<(&'static str, String)> {
    settings.iter().filter_map(|setting| Some((setting.key, (setting.show)(source)?))).collect()
}
