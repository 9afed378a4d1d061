//! Tests of [`RequestQueue`]. The property test compares it with a brute-force model that shares none of its code.

use std::collections::BTreeSet;

use outboard_calls::{
    Stream,
    wire::{RequestHeader, flag},
};

use super::queue::{RequestId, RequestQueue};

fn new_header(thread: u32, stream: usize, event: usize, flags: u16) -> RequestHeader {
    RequestHeader { thread, stream, event, flags, ..RequestHeader::default() }
}

/// Whether `later` starts while `first` is running.
fn can_overtake(first: RequestHeader, later: RequestHeader) -> bool {
    let mut queue = RequestQueue::default();
    queue.start_or_enqueue(&first, &[]).unwrap();
    queue.start_or_enqueue(&later, &[]).is_some()
}

#[test]
fn independent_request_overtakes_posted_request() {
    let launch = new_header(1, 8, 0, 0);
    assert!(can_overtake(launch, new_header(2, 16, 0, 0)));
    assert!(can_overtake(launch, new_header(2, 0, 0, flag::UNORDERED)));
    assert!(can_overtake(launch, new_header(2, 0, 32, flag::REPLY)));
    assert!(can_overtake(new_header(1, Stream::LEGACY.0, 0, 0), new_header(2, 16, 0, flag::NON_BLOCKING)));
}

#[test]
fn dependent_request_waits_for_posted_request() {
    let launch = new_header(1, 8, 0, 0);
    assert!(!can_overtake(launch, new_header(1, 16, 0, flag::UNORDERED)));
    assert!(!can_overtake(launch, new_header(2, 8, 0, 0)));
    assert!(!can_overtake(launch, new_header(2, Stream::LEGACY.0, 0, 0)));
    assert!(!can_overtake(launch, new_header(2, 0, 0, flag::REPLY)));
    assert!(!can_overtake(new_header(1, 8, 32, 0), new_header(2, 16, 32, 0)));
}

#[test]
fn blocking_request_does_not_delay_other_threads() {
    assert!(can_overtake(new_header(1, 0, 0, flag::REPLY), new_header(2, 8, 0, 0)));
}

#[test]
fn started_requests_leave_the_index() {
    const LIVE_EVENTS: usize = 50_000;
    let (mut queue, mut message) = (RequestQueue::default(), outboard_link::new_message_buffer());
    (1..=LIVE_EVENTS).for_each(|event| queue.enqueue(&new_header(1, 8, event, 0), &[]));
    for remaining_events in (1..=LIVE_EVENTS).rev() {
        assert_eq!(queue.count_indexed_handles(), remaining_events + 1);
        let id = queue.start_next(&mut message).unwrap();
        queue.finish(id);
    }
    assert_eq!(queue.count_indexed_handles(), 0);
}

/// Streams 1 to 3 are blocking, with 1 the legacy stream. Streams 4 and 5 are non-blocking.
const STREAM_COUNT: usize = 5;
const BLOCKING_STREAMS: [usize; 3] = [1, 2, 3];
const EVENT_COUNT: usize = 3;

/// An object whose state a request reads or changes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Object {
    Stream(usize),
    Event(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Queued,
    Running(RequestId),
    Finished,
}

struct ModelRequest {
    thread: u32,
    is_posted: bool,
    /// Two requests conflict if these sets intersect.
    objects: BTreeSet<Object>,
    phase: Phase,
}

/// Returns a random request, in its wire form and as the model describes it.
fn generate_request(rng: &mut fastrand::Rng, thread_count: u32) -> (RequestHeader, ModelRequest) {
    let (thread, is_posted, is_unordered) = (rng.u32(..thread_count), rng.u8(..4) > 0, rng.u8(..8) == 0);
    let (stream, event) = (rng.usize(..=STREAM_COUNT), if rng.bool() { rng.usize(1..=EVENT_COUNT) } else { 0 });
    let objects = match (stream, event) {
        _ if is_unordered => BTreeSet::new(),
        (0, 0) => (1..=STREAM_COUNT).map(Object::Stream).chain((1..=EVENT_COUNT).map(Object::Event)).collect(),
        _ => {
            // Work on the legacy stream is ordered with every blocking stream.
            let streams = if stream == Stream::LEGACY.0 { BLOCKING_STREAMS.to_vec() } else { vec![stream] };
            let objects = streams.into_iter().map(Object::Stream).chain([Object::Event(event)]);
            objects.filter(|object| !matches!(object, Object::Stream(0) | Object::Event(0))).collect()
        }
    };
    let is_non_blocking = stream != 0 && !BLOCKING_STREAMS.contains(&stream);
    let flags = [(!is_posted, flag::REPLY), (is_unordered, flag::UNORDERED), (is_non_blocking, flag::NON_BLOCKING)];
    let flags = flags.iter().filter(|(is_set, _)| *is_set).map(|(_, bit)| bit).sum();
    (new_header(thread, stream, event, flags), ModelRequest { thread, is_posted, objects, phase: Phase::Queued })
}

/// The oracle: whether the request at `index` is queued and no unfinished earlier request must precede it.
fn is_runnable(model: &[ModelRequest], index: usize) -> bool {
    let request = &model[index];
    let must_precede = |earlier: &ModelRequest| {
        earlier.thread == request.thread || (earlier.is_posted && !earlier.objects.is_disjoint(&request.objects))
    };
    request.phase == Phase::Queued
        && !model[..index].iter().any(|earlier| earlier.phase != Phase::Finished && must_precede(earlier))
}

/// Returns a message that identifies `index`. Long queues of them exceed the size at which a queue is reallocated.
fn build_message(index: usize) -> Vec<u8> {
    vec![u8::try_from(index).unwrap(); 1 + index * 37]
}

/// A request starts only when the oracle allows it, and is never delayed when the oracle allows it.
#[test]
fn random_schedules_match_the_oracle() {
    const REQUEST_COUNT: usize = 60;
    let (mut delayed_count, mut overtaking_count) = (0, 0);
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (thread_count, arrival_weight) = (rng.u32(2..7), rng.u8(1..6));
        let (mut queue, mut message) = (RequestQueue::default(), outboard_link::new_message_buffer());
        let mut model: Vec<ModelRequest> = Vec::new();
        while model.len() < REQUEST_COUNT || model.iter().any(|request| request.phase != Phase::Finished) {
            let has_runnable = (0..model.len()).any(|index| is_runnable(&model, index));
            assert_eq!(queue.has_runnable(), has_runnable, "seed {seed}");
            match rng.u8(..2 + arrival_weight) {
                0 => {
                    let started = queue.start_next(&mut message);
                    assert_eq!(started.is_some(), has_runnable, "seed {seed}");
                    let Some(id) = started else { continue };
                    let index = usize::from(message[0]);
                    assert!(is_runnable(&model, index) && message[..] == build_message(index), "seed {seed}");
                    model[index].phase = Phase::Running(id);
                }
                1 => {
                    let running = model.iter_mut().filter(|request| matches!(request.phase, Phase::Running(_)));
                    if let Some(request) = rng.choice(running.collect::<Vec<_>>())
                        && let Phase::Running(id) = std::mem::replace(&mut request.phase, Phase::Finished)
                    {
                        queue.finish(id);
                    }
                }
                _ if model.len() < REQUEST_COUNT => {
                    let (index, (header, request)) = (model.len(), generate_request(&mut rng, thread_count));
                    model.push(request);
                    if rng.u8(..5) == 0 {
                        queue.enqueue(&header, &build_message(index));
                        continue;
                    }
                    let started = queue.start_or_enqueue(&header, &build_message(index));
                    assert_eq!(started.is_some(), is_runnable(&model, index), "seed {seed}, request {index}");
                    match started {
                        Some(id) => {
                            overtaking_count +=
                                usize::from(model[..index].iter().any(|earlier| earlier.phase != Phase::Finished));
                            model[index].phase = Phase::Running(id);
                        }
                        None => delayed_count += 1,
                    }
                }
                _ => {}
            }
        }
    }
    assert!(delayed_count > 500 && overtaking_count > 500, "{delayed_count} delayed, {overtaking_count} overtaking");
}
