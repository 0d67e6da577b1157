//! Asks the management API a mover's questions, beside its work.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;

use damper_broker::amqp::login::Login;
use damper_broker::queue::ApiError;
use damper_engine::mover::{ApiAnswer, ApiQuestion, Mover};
use damper_host::clock;
use damper_host::config::Config;
use damper_host::management::ManagementApi;

/// A queue's statistics are slow for the broker to gather, and a sidecar needs none.
const WITHOUT_STATISTICS: &str = "?columns=type,arguments&disable_stats=true";

type Asking = Pin<Box<dyn Future<Output = Result<ApiAnswer, ApiError>>>>;

/// Making a client may read the system's certificates, so one is kept for as long as what it was made from.
struct Client {
    config: Rc<Config>,
    node: usize,
    login: Login,
    api: Result<ManagementApi, ApiError>,
}

/// For one side connection.
#[derive(Default)]
pub struct ApiAsker {
    client: Option<Box<Client>>,
    asking: Option<Asking>,
}

impl ApiAsker {
    /// Returns whether the mover has had an answer.
    pub fn poll(&mut self, mover: &mut Mover, vhost: &str, config: &Rc<Config>, context: &mut Context<'_>) -> bool {
        if self.client.take_if(|client| !Rc::ptr_eq(&client.config, config)).is_some() {
            mover.forget_api_failure();
        }
        if self.asking.is_none()
            && let Some(question) = mover.next_api_question(clock::now())
        {
            self.asking = Some(Box::pin(ask(self.api_for(&question, vhost, config), question)));
        }
        let Some(std::task::Poll::Ready(answer)) = self.asking.as_mut().map(|it| it.as_mut().poll(context)) else {
            return false;
        };
        self.asking = None;
        mover.on_api_answer(answer, clock::now());
        true
    }

    fn api_for(&mut self, question: &ApiQuestion, vhost: &str, config: &Rc<Config>) -> Result<ManagementApi, ApiError> {
        let ApiQuestion { node, login, .. } = question;
        self.client.take_if(|it| it.node != *node || it.login != *login);
        let make = || {
            let api = ManagementApi::new(&config.management.url, &config.upstreams[*node], vhost, login, config);
            Box::new(Client { config: config.clone(), node: *node, login: login.clone(), api })
        };
        self.client.get_or_insert_with(make).api.clone()
    }
}

async fn ask(api: Result<ManagementApi, ApiError>, question: ApiQuestion) -> Result<ApiAnswer, ApiError> {
    let api = api?;
    let policies = match question.policies {
        Some(policies) => policies,
        None => {
            api.verify(&question.cluster).await?;
            Arc::new(api.policies().await?)
        }
    };
    let mut reports = Vec::new();
    for queue in question.queues {
        // One queue whose node is down must not cost all the others their policies.
        if let Ok(Some(report)) = api.queue(&queue, WITHOUT_STATISTICS).await {
            reports.push((queue, report));
        }
    }
    Ok(ApiAnswer { policies, reports })
}
