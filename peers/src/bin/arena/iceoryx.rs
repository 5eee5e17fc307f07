//! iceoryx2, as a side.

use iceoryx2::node::Node;
use iceoryx2::prelude::{BackpressureStrategy, LogLevel, NodeBuilder, ipc, set_log_level};
use iceoryx2::service::port_factory::publish_subscribe::PortFactory;
use peers::{Side, each, opaque};

use crate::hand_over::{QUEUE, while_able};

/// 4 KiB.
type Payload = [u64; 512];

/// The service of the row whose first process is `row`.
fn service(row: u32) -> (Node<ipc::Service>, PortFactory<ipc::Service, Payload, ()>) {
    set_log_level(LogLevel::Error);
    let node = NodeBuilder::new().create::<ipc::Service>().expect("a node can be made");
    let name = format!("pinhold-peers-{row}").as_str().try_into().expect("it is a plain name");
    let service = node.service_builder(&name).publish_subscribe::<Payload>().history_size(0);
    let service = service.subscriber_max_buffer_size(QUEUE).enable_safe_overflow(false);
    let service = service.max_publishers(1).max_subscribers(1).open_or_create();
    (node, service.expect("the service can be opened"))
}

/// Loans a sample, and drops it unsent.
pub fn singly<'a>() -> Side<'a> {
    Side::one("iceoryx2", || {
        let (node, service) = service(std::process::id());
        let publisher = service.publisher_builder().create().expect("a publisher can be made");
        each(move || {
            let _keep = (&node, &service);
            let sample = publisher.loan_uninit().expect("there is room");
            opaque(sample.payload().as_ptr().addr());
        })
    })
}

/// The work of [`crate::hand_over`].
pub fn hand_over<'a>() -> Side<'a> {
    let row = std::process::id();
    let receive = move || {
        let ((node, service), mut number) = (service(row), 0);
        let subscriber = service.subscriber_builder().create().expect("a subscriber can be made");
        while_able(move || {
            let _keep = (&node, &service);
            let Some(sample) = subscriber.receive().expect("it can receive") else { return false };
            assert_eq!(sample[0], number);
            number += 1;
            true
        })
    };
    let send = move || {
        let ((node, service), mut number) = (service(row), 0);
        let publisher = service.publisher_builder();
        let publisher = publisher.backpressure_strategy(BackpressureStrategy::DiscardData).create();
        let publisher = publisher.expect("a publisher can be made");
        while_able(move || {
            let _keep = (&node, &service);
            let mut sample = publisher.loan_uninit().expect("there is room");
            // SAFETY: the payload starts with a word, and mapped memory is always initialised.
            let sample = unsafe {
                sample.payload_mut().as_mut_ptr().cast::<u64>().write(number);
                sample.assume_init()
            };
            let is_sent = sample.send().expect("it can send") == 1;
            number += u64::from(is_sent);
            is_sent
        })
    };
    Side::one("iceoryx2", receive).beside(send)
}
