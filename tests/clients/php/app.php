<?php

// A plain php-amqplib app. Its commands and output are described in ../main.rs.

declare(strict_types=1);

use PhpAmqpLib\Channel\AMQPChannel;
use PhpAmqpLib\Connection\AMQPStreamConnection;
use PhpAmqpLib\Message\AMQPMessage;

require_once 'PhpAmqpLib/autoload.php';

function handle(string $body): void
{
    echo "got $body\n";
    if (str_starts_with($body, 'poison')) {
        throw new DomainException($body);
    } elseif (str_starts_with($body, 'crash')) {
        posix_kill(posix_getpid(), SIGKILL);
    } elseif (str_starts_with($body, 'slow')) {
        usleep(200_000);
    }
    echo "done $body\n";
}

/** @param list<string> $bodies */
function send(AMQPChannel $channel, string $queue, array $bodies): void
{
    $channel->confirm_select();
    foreach ($bodies as $body) {
        $channel->basic_publish(new AMQPMessage($body), '', $queue);
    }
    $channel->wait_for_pending_acks();
}

function work(AMQPChannel $channel, string $queue): void
{
    $stopping = false;
    pcntl_async_signals(true);
    pcntl_signal(SIGTERM, function () use (&$stopping): void {
        $stopping = true;
    });
    $channel->basic_qos(0, 10, false);
    $tag = $channel->basic_consume($queue, callback: function (AMQPMessage $message): void {
        try {
            handle($message->getBody());
            $message->ack();
        } catch (DomainException) {
            $message->nack(requeue: true);
        }
    });
    while (!$stopping) {
        $channel->wait();
    }
    $channel->basic_cancel($tag);
}

$url = parse_url((string) getenv('AMQP_URL'));
$queue = (string) getenv('QUEUE');
$vhost = rawurldecode(substr($url['path'], 1));
$connection = new AMQPStreamConnection($url['host'], $url['port'], $url['user'], $url['pass'], $vhost);
match ($argv[1]) {
    'send' => send($connection->channel(), $queue, array_slice($argv, 2)),
    'work' => work($connection->channel(), $queue),
};
$connection->close();
