// Asks a server for the species of two irises over REST, with nothing but Go's standard library.
//
// Usage: go run . [URL [MODEL]]. The API key, if the server needs one, is read from CORKAGE_API_KEY.
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/url"
	"os"
	"time"
)

type input struct {
	Name     string    `json:"name"`
	Datatype string    `json:"datatype"`
	Shape    []int     `json:"shape"`
	Data     []float32 `json:"data"`
}

type output struct {
	Name  string `json:"name"`
	Shape []int  `json:"shape"`
	// The values are flat, in row-major order. Their Go type depends on the output's datatype.
	Data json.RawMessage `json:"data"`
}

var client = &http.Client{Timeout: time.Minute}

// infer returns the model's outputs by name.
func infer(server, model string, inputs ...input) (map[string]output, error) {
	body, err := json.Marshal(map[string]any{"inputs": inputs})
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequest("POST", server+"/v2/models/"+url.PathEscape(model)+"/infer", bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if key := os.Getenv("CORKAGE_API_KEY"); key != "" {
		request.Header.Set("Authorization", "Bearer "+key)
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if body, err = io.ReadAll(response.Body); err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		// A program tells errors apart by this header, since their wording may change.
		return nil, fmt.Errorf("%s (%s): %s", response.Status, response.Header.Get("Corkage-Error-Code"), body)
	}

	var reply struct{ Outputs []output }
	if err := json.Unmarshal(body, &reply); err != nil {
		return nil, err
	}
	outputs := map[string]output{}
	for _, each := range reply.Outputs {
		outputs[each.Name] = each
	}
	return outputs, nil
}

func argument(position int, otherwise string) string {
	if position < len(os.Args) {
		return os.Args[position]
	}
	return otherwise
}

func main() {
	log.SetFlags(0)
	flowers := input{"measurements", "FP32", []int{2, 4}, []float32{5.1, 3.5, 1.4, 0.2, 6.9, 3.1, 5.8, 2.3}}
	outputs, err := infer(argument(1, "http://localhost:8000"), argument(2, "iris"), flowers)
	if err != nil {
		log.Fatal(err)
	}

	var species []string
	var probabilities []float32
	for name, values := range map[string]any{"species": &species, "probabilities": &probabilities} {
		if err := json.Unmarshal(outputs[name].Data, values); err != nil {
			log.Fatalf("%s: %v", name, err)
		}
	}
	classes := outputs["probabilities"].Shape[1]
	for row, name := range species {
		fmt.Printf("%s %.4f\n", name, probabilities[row*classes:(row+1)*classes])
	}
}
