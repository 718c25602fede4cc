<?php
// Runs the example for test_examples.py, which describes the input and the output.

require __DIR__ . '/../../../examples/php/DataKey.php';

$job = json_decode(stream_get_contents(STDIN));
$results = [];
foreach ($job->calls as [$method, $value, $aad]) {
    try {
        $key = new DataKey($job->rows, array_map('hex2bin', $job->roots), $job->folding);
        $results[] = ['value' => bin2hex(implode((array) $key->$method(hex2bin($value), hex2bin($aad))))];
    } catch (RuntimeException $error) {
        $results[] = ['error' => $error->getMessage()];
    }
}
echo json_encode($results);
